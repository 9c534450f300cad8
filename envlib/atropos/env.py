"""Atropos's `BaseEnv`, with the hooks and attributes that Distaff's own `BaseEnv` does not have."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from envlib import config as core_config
from envlib.atropos.config import APIServerConfig, BaseEnvConfig, from_atropos_layout
from envlib.atropos.episode_runner import AtroposEpisodeRunner
from envlib.atropos.server import ServerManager
from envlib.atropos.siblings import gather_or_cancel
from envlib.env import base as core
from envlib.env.scored_items import Item, fields_of_items
from envlib.runtime.errors import DistaffError, first_line
from envlib.storage.files import write_text
from envlib.types.group import ATROPOS_KEYS, DICT_FIELDS
from envlib.types.plain import plain_metrics, plain_number

log = logging.getLogger("distaff")

FORMAT = 1
FORMAT_KEY = "distaff_format"
# The lists that Atropos's own `collect_trajectories` always returns, even if they are empty.
_ITEM_KEYS = ("tokens", "masks", "scores", "advantages", "ref_logprobs", "messages", "overrides", "images")


class ScoredDataGroup(dict[str, Any]):
    """A dict, as in Atropos. It is validated after the hooks have finished with it.

    Each of Atropos's fields is created empty when it is first used, as an item or as an attribute.

        group = ScoredDataGroup()
        group["tokens"].append([5, 6])
        group.masks.append([-100, 6])
    """

    def __missing__(self, key: str) -> Any:
        if key not in (*ATROPOS_KEYS, "errors"):
            raise KeyError(key)
        return self.setdefault(key, {} if key in DICT_FIELDS else [])

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"a ScoredDataGroup has no field {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class BaseEnv(core.BaseEnv):
    """A drop-in base class for an environment that was written for `atroposlib`.

    Implement `get_next_item`, and either `collect_trajectory` or `collect_trajectories`. The `slurm` and
    `testing` arguments are accepted and ignored.
    """

    env_config_cls: ClassVar[type[core_config.BaseEnvConfig]] = BaseEnvConfig
    server_config_cls = APIServerConfig
    ignored_flags = ("slurm", "testing")
    adapt_config = staticmethod(from_atropos_layout)
    config: BaseEnvConfig

    def __init__(
        self,
        config: BaseEnvConfig,
        server_configs: APIServerConfig | Sequence[APIServerConfig] = (),
        slurm: bool = False,
        testing: bool = False,
    ) -> None:
        super().__init__(config, server_configs)
        servers = [server.config for server in self.server.pool.servers]
        self.server = ServerManager(servers, config.temperature, lambda: self.tokenizer)
        self.rollouts_for_wandb: list[Any] = []
        self.completion_lengths: list[int] = []
        self.curr_step, self.max_token_len, self.checkpoint_dir = 0, -1, ""
        self.wandb_prepend = config.name
        default_workers = config.max_num_workers_per_node * len(servers)
        workers = config.max_num_workers if config.max_num_workers > 0 else default_workers
        self.episode_runner = AtroposEpisodeRunner(self, workers)

    @classmethod
    def config_init(cls) -> Any:
        return cls.env_config_cls.model_construct(), [APIServerConfig()]

    async def collect_trajectories(self, item: Item) -> tuple[Any, list[Item]]:
        """Run `collect_trajectory` `group_size` times. Return the group, and the items for the backlog.

        If one call fails, the whole group does, as in Atropos, and the other calls are cancelled.
        """
        copy = self.episode_runner.copy_task
        calls = (self.collect_trajectory(copy(item)) for _ in range(self.config.group_size))
        results = await gather_or_cancel(calls)
        samples: list[Any] = [sample for sample, _ in results if sample is not None]
        group = ScoredDataGroup({key: [] for key in _ITEM_KEYS}, group_overrides={})
        group.update(fields_of_items(samples))
        group["errors"] = ["Skipped: collect_trajectory returned None"] * (len(results) - len(samples))
        return group, [next_item for _, backlog in results for next_item in backlog]

    async def postprocess_histories(self, trajectories: Any) -> Any:
        """Override this to change an item's group, or to return a list of groups, before it is validated."""
        return trajectories

    async def cleanup(self) -> None:
        """Runs after each item."""

    # Logging.

    async def add_rollouts_for_wandb(self, scored_data: Any, item: Item = None) -> None:
        """Keep the decoded text and the score of a group's first samples in `rollouts_for_wandb`."""
        count = self.config.num_rollouts_per_group_for_logging
        samples = list(zip(scored_data["tokens"], scored_data["scores"], strict=True))
        samples = samples if count < 0 else samples[:count]
        self.rollouts_for_wandb.append([(self.tokenizer.decode(tokens), score) for tokens, score in samples])
        del self.rollouts_for_wandb[: -max(1, self.config.num_rollouts_to_keep)]

    async def create_rollout_table(self, wandb_metrics: dict[str, Any]) -> dict[str, Any]:
        """Add no table. A run's metrics hold only numbers, and its rollout store holds the rollouts."""
        return wandb_metrics

    async def wandb_log(self, wandb_metrics: dict[str, Any] | None = None) -> None:
        metrics = dict(wandb_metrics or {})
        if self.completion_lengths:
            metrics["train/completion_lengths"] = fmean(self.completion_lengths)
        await super().wandb_log(await self.create_rollout_table(metrics) or metrics)
        self.rollouts_for_wandb, self.completion_lengths = [], []

    async def evaluate_log(
        self,
        metrics: dict[str, Any],
        task_name: str | None = None,
        model_name: str | None = None,
        start_time: float | None = None,
        end_time: float | None = None,
        generation_parameters: dict[str, Any] | None = None,
        samples: list[dict[str, Any]] | None = None,
        verbose: bool = True,
    ) -> None:
        """Add the numeric values to the evaluation's metrics, and save the results in Atropos's layout."""
        numbers = {name: value for name, value in metrics.items() if plain_number(value) is not None}
        self.episode_runner.logged_metrics |= plain_metrics(numbers)
        if not self.config.data_dir_to_save_evals:
            return
        folder, now = Path(self.config.data_dir_to_save_evals), time.time()
        folder.mkdir(parents=True, exist_ok=True)
        general = {
            "model_name": model_name or self.server.model.name,
            "total_evaluation_time_seconds": str((end_time or now) - (start_time or now)),
            "generation_parameters": {"max_new_tokens": self.config.max_token_length}
            | (generation_parameters or {}),
        }
        task = task_name or f"{self.name or type(self).__name__}_eval"
        results = {f"atropos|{task}|0": metrics, "all": metrics}
        report = {FORMAT_KEY: FORMAT, "config_general": general, "results": results}
        write_text(folder / "metrics.json", _json_line(report))
        if samples:
            write_text(folder / "samples.jsonl", "".join(map(_json_line, samples)))

    # The environment's own state.

    def save_checkpoint(self, step: int, data: dict[str, Any] | None = None) -> None:
        """Save `data` as the environment's state at `step`. Override this to supply the data."""
        if data is not None:
            self._state_folder().mkdir(parents=True, exist_ok=True)
            write_text(self._state_folder() / f"step-{step}.json", _json_line({FORMAT_KEY: FORMAT} | data))

    def load_checkpoint(self) -> None:
        """Load the latest state saved at or before `curr_step`. Each of its keys becomes an attribute."""
        paths = {path.stem.removeprefix("step-"): path for path in self._state_folder().glob("step-*.json")}
        steps = [step for step in paths if step.isdecimal() and int(step) <= self.curr_step]
        if not steps:
            return
        path = paths[max(steps, key=int)]
        try:
            data = json.loads(path.read_bytes())
            if data.pop(FORMAT_KEY, FORMAT) > FORMAT:
                raise DistaffError(f"{path} was written by a newer Distaff. Upgrade Distaff to read it")
        except (ValueError, TypeError, AttributeError) as error:
            raise DistaffError(f"{path} is damaged ({first_line(error)}). Move it away") from None
        for key, value in data.items():
            setattr(self, key, value)

    def _state_folder(self) -> Path:
        return Path(self.checkpoint_dir, "env_checkpoints", str(self.wandb_prepend))


def _json_line(value: Any) -> str:
    return json.dumps(value, default=lambda obj: obj.tolist() if hasattr(obj, "tolist") else str(obj)) + "\n"
