"""The request and response bodies of the rollout API. `docs/api.md` lists them by route."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from envlib.types.group import ScoredDataGroup
from envlib.types.routed_experts import RoutedExpertsShape

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
MAX_SKIPPED_TASKS = 10**7
"""The most tasks under `env.skip_epochs`. The rollout API shuffles them once for each epoch."""


class WireModel(BaseModel):
    """The base class of every body. It rejects NaN, infinity and invalid Unicode."""

    # Pydantic checks that a string is valid Unicode only if the string has a length limit.
    model_config = ConfigDict(allow_inf_nan=False, str_max_length=2**30)


class DataCursor(WireModel):
    """An environment's position in its data at some step. Checkpoints store it."""

    next_ticket: Count
    turn: float
    """The environment's virtual time in the weighted fair scheduling of several environments."""
    in_flight: list[Count] = Field(max_length=100_000)
    """The tickets before `next_ticket` that no step so far has used or dropped."""
    lease_id: str | None = Field(None, max_length=64)
    """The random id of that step's lease, by which a store knows that a checkpoint is its own."""


class TrainerInfo(WireModel):
    """What a trainer sends when it registers with the rollout API."""

    model: str
    vocab_size: Positive
    step: Count
    """The step of the checkpoint that the trainer starts from."""
    steps: Positive
    groups_per_step: Positive
    """The groups in a batch. All the groups of one task count as one."""
    max_tasks_per_step: Positive
    max_staleness: Count
    envs: Positive = 1
    """How many environments to wait for before the run begins."""
    route_shape: RoutedExpertsShape | None = None
    """Set if the trainer replays routed experts, so that the API can check them when a group arrives."""
    places: dict[str, DataCursor] = {}
    """The data cursors in the checkpoint. A store that does not know an environment resumes it there."""
    needs_labels: str | None = None
    """The setting, if any, that requires clients to read a server's weight version before sampling."""
    checkpoint_every: Positive = 1
    wandb_project: str = "distaff"
    earlier_models: list[str] = []
    """Other names of the run's model that the trainer has accepted, such as its path before a move."""
    has_teacher: bool = False
    """With a teacher, a group whose rewards are all equal still has a learning signal, and is kept."""


class TaskSkipping(WireModel):
    """How an environment's tickets map to its tasks, and for how long a task without signal is skipped."""

    seed: str = Field(max_length=1000)
    tasks: Positive = Field(le=MAX_SKIPPED_TASKS)
    epochs: Positive = Field(le=1000)


class EnvInfo(WireModel):
    """What an environment sends when it registers with the rollout API."""

    name: str = Field(pattern=r"^[\w.-]+$")
    weight: float = Field(1.0, gt=1e-12)
    drop_no_signal: bool = True
    group_size: Positive | None = None
    skipping: TaskSkipping | None = None


class Step(WireModel):
    step: Count


class Commit(Step):
    """Reports that the checkpoint of `step` has been saved."""

    oldest: Count | None = None
    """The step of the oldest checkpoint on disk. The store keeps the groups of all later steps."""


class Published(WireModel):
    """Reports a new weight version on the inference servers, and whether to evaluate it."""

    version: Count
    evaluate: bool = False
    evaluation_step: Count | None = None
    """With `evaluate`, the step of an evaluation that began under an earlier version, and goes on."""


class Finish(WireModel):
    reason: str


class WorkRequest(WireModel):
    """A request for work, which lists what the environment is already doing.

    The response never repeats that work, so the request is safe to retry.
    """

    env: str
    tickets: list[Count] = []
    evaluating: Count | None = None
    epoch: Count | None = None
    """The `epoch` of the last response."""


class Work(WireModel):
    """The response to a `WorkRequest`: the tasks to sample, and the state of the run."""

    version: int = 0
    tickets: list[int] = []
    """One ticket for each task to sample. Ticket n is the n-th task, and `str(n)` is its group's key."""
    evaluate: bool = False
    finished: str | None = None
    """Why the run is over, once it is."""
    epoch: int | None = None
    """Changes when a trainer starts. Its weights may be older, so the work in progress must restart."""
    labelled: bool = True
    """Whether the servers report a weight version. False under an Atropos trainer, which sets none."""
    final_step: int = 0
    """The step of the last checkpoint."""
    evaluation_step: int | None = None
    """The step to report the evaluation under, if it is earlier than `version`."""
    has_teacher: bool = False


class Evaluation(WireModel):
    """One environment's metrics on its held-out tasks, with the weights of `step`."""

    env: str
    step: Count
    metrics: dict[str, float]


class Waiting(WireModel):
    """The response to a long poll whose result is not ready yet."""

    waiting_for: str
    silent_seconds: float = 0.0
    """How long it has been since the last request from an environment that the run is waiting for."""


class Evaluations(WireModel):
    results: list[Evaluation]


class Outcome(WireModel):
    """A summary of one task without its tokens, including whether it was dropped and why."""

    env: str
    dropped: Literal["no_signal", "no_episodes", "stale", "invalid", "abandoned"] | None = None
    version: int
    """The oldest weight version among the task's tokens."""
    rewards: list[float] = []
    sampled_tokens: int = 0
    metrics: dict[str, float] = {}
    errors: list[str] = []


class Batch(WireModel):
    """The groups that are leased to the trainer for one step.

    `groups` is empty if none of the tasks that the step tried produced a usable group.
    """

    step: int
    outcomes: list[Outcome]
    """Every task of the step, including dropped ones. The trained groups alone would bias the reward."""
    groups: list[ScoredDataGroup]
    places: dict[str, DataCursor] = {}
    """Each environment's data cursor, to be saved in the checkpoint of this step."""


class Status(WireModel):
    """The state of the run, as `/v1/status` returns it."""

    run_dir: str
    version: int | None
    leased_step: int
    evaluating: list[str]
    counts: dict[str, int]
    """The number of tasks in each state: sampling, queued, leased, trained or dropped."""
    dropped: dict[str, int]
    """The number of dropped tasks, by reason."""
    repeats: int = 0
    """How many times a group that was already stored has been posted again."""
    atropos_envs: list[str] = []
    """The environments that registered through the Atropos-compatible routes."""
    skipped: dict[str, int] = {}
    """The number of tasks that each environment is skipping under `env.skip_epochs`."""
    finished: str | None
