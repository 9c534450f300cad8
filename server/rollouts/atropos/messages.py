"""The request bodies of Atropos's routes, and conversion between Atropos's groups and Distaff's."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter

from envlib.types.group import ATROPOS_KEYS, ScoredDataGroup
from envlib.types.protocol import Count, Positive, WireModel
from envlib.types.serialization import SerializedGroup

Int32 = Annotated[int, Field(gt=-(2**31), lt=2**31)]
"""A 32-bit integer. It may be negative, because Atropos writes -1 for a number that is not set."""


class Registration(WireModel):
    """What an Atropos trainer sends to `/register`."""

    wandb_group: str
    wandb_project: str
    checkpoint_dir: str
    batch_size: int = Field(ge=1, le=2**20)
    """Counted in samples, not in groups."""
    max_token_len: Int32
    save_checkpoint_interval: Int32
    starting_step: Count
    num_steps: Int32


class EnvRegistration(WireModel):
    """What an Atropos environment sends to `/register-env`."""

    max_token_length: Int32
    desired_name: str | None = Field(max_length=200)
    weight: float | None = Field(lt=1e12)
    group_size: Positive
    min_batch_allocation: float | None = None

    @property
    def share(self) -> float:
        """The environment's mixing weight, which the ledger needs to be positive."""
        return 1.0 if self.weight is None else max(self.weight, 1e-6)


class EnvId(WireModel):
    env_id: Int32


class Group(ScoredDataGroup):
    """A group as an Atropos environment posts it."""

    model_config = ConfigDict(extra="ignore")

    tokens: list[list[int]]
    masks: list[list[int]]
    scores: list[float]
    env_id: Int32 | None = None

    def serialized(self, env: str, key: str) -> SerializedGroup:
        """Serialize the group for the ledger, without validating its numbers a second time."""
        group = ScoredDataGroup.model_construct(**{name: self[name] for name in (*ATROPOS_KEYS, "env_id")})
        stated = group.stated_temperature()
        group.env, group.key, group.temperature = env, key, 1.0 if stated is None else float(stated)
        return SerializedGroup.of(group)


GROUPS = TypeAdapter(list[Group])


def as_atropos(body: bytes | str) -> dict[str, Any]:
    """Convert a stored group to the JSON object that an Atropos trainer expects."""
    group = SerializedGroup.read(body)
    fields, metadata = group.fields(), group.metadata
    stated = map(metadata.stated_temperature_of, range(len(metadata.overrides or [None])))
    if metadata.temperature != 1 and None in stated:  # Atropos's default is 1
        fields["generation_params"] = (metadata.generation_params or {}) | {
            "temperature": metadata.temperature
        }
    return {name: fields.get(name) for name in (*ATROPOS_KEYS, "env_id")}
