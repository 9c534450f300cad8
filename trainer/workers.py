"""Building the learner on every rank, and keeping the ranks in lockstep.

Rank 0 runs the training loop and talks to the servers. It broadcasts each call to its learner as a command,
and the other ranks repeat that call in `worker_loop`.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import numpy as safetensors
from torch import Tensor

from envlib.config import RunConfig
from envlib.runtime import heartbeat
from envlib.runtime.pretrained import base_folder
from envlib.types.serialization import AnyGroup, SerializedGroup, as_serialized
from modellib.attention_window import configured_window
from modellib.checkpoints.multimodal import set_base
from modellib.deferred import open_model, require_trainable
from modellib.heap import release_free_memory
from modellib.loading import load_model, pick_dtype
from modellib.moe_routers import is_moe
from trainer.checkpoint import save_load as checkpoints
from trainer.distributed.rank_info import RankInfo
from trainer.distributed.world import World, init_distributed
from trainer.learner import Learner
from trainer.model.lora import add_adapter, init_adapter
from trainer.model.weight_export import Reader, WeightExporter, dtype_name
from trainer.oom import explaining_out_of_memory, piece_bytes
from trainer.signals import deferring_signals
from trainer.teacher import TEACHER_LOGPROBS, Teacher

log = logging.getLogger("distaff")


class Rank0Weights(WeightExporter):
    """Exports weights on rank 0, and commands the other ranks to contribute their shards."""

    _failure: Exception | None = None
    """The error that interrupted rank 0 during a bucket, for which the other ranks are still waiting."""

    def write(self, folder: Path, reader: Reader, dtype: torch.dtype, files: int = 1) -> None:
        self._world.broadcast(["write_weights", str(folder), reader, dtype_name(dtype), files])
        super().write(folder, reader, dtype, files)

    def bucket(self, index: int, reader: Reader, dtype: torch.dtype) -> dict[str, Tensor]:
        if self._failure:  # another server's thread is asking, and a further command would hang
            raise self._failure
        self._world.broadcast(["bucket", index, reader, dtype_name(dtype)])
        try:
            return super().bucket(index, reader, dtype)
        except Exception as error:
            self._failure = error
            raise


class Rank0Learner(Learner):
    """The learner on rank 0 of several. It broadcasts each call that needs all ranks before making it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.exporter = Rank0Weights(self.model, self.config, self.world)

    def step(self, groups: Sequence[AnyGroup], version: int) -> dict[str, float]:
        self.world.broadcast(["step", version])
        metrics = super().step(broadcast_groups(self.world, groups), version)
        _release_memory(self.world)
        return metrics

    def cross_entropy(self, groups: Sequence[AnyGroup]) -> float:
        self.world.broadcast(["cross_entropy"])
        return super().cross_entropy(broadcast_groups(self.world, groups))

    def compute_logprobs(self, tokens: list[int], start: int, temperature: float) -> list[float]:
        self.world.broadcast(["compute_logprobs", tokens, start, temperature])
        return super().compute_logprobs(tokens, start, temperature)

    def weights(self, device: str, dtype: torch.dtype) -> dict[str, Tensor]:
        self.world.broadcast(["weights"])
        return super().weights(device, dtype)

    def save_optimizer_state(self, folder: Path) -> None:
        self.world.broadcast(["save_optimizer_state", str(folder.resolve())])
        super().save_optimizer_state(folder)


def build_learner(config: RunConfig, world: World, checkpoint: Path | None) -> Learner:
    """Build rank 0's learner, from `checkpoint` if given. The other ranks must be in `worker_loop`."""
    world.broadcast(checkpoint and str(checkpoint.resolve()))
    learner = _load(Rank0Learner if world.world_size > 1 else Learner, config, world, checkpoint)
    if is_moe(learner.model) and not config.trainer.routing_replay:
        log.info("this is an MoE model. trainer.routing_replay would train on the experts used in sampling")
    return learner


@contextmanager
def leading_rank(config: RunConfig, rank_info: RankInfo | None) -> Iterator[World | None]:
    """Join the trainer's ranks. Rank 0 gets the world at once, and any other gets `None` once it is done."""
    with init_distributed(config.trainer, rank_info) as world, explaining_out_of_memory(config):
        if world.rank:
            with deferring_signals():  # rank 0 needs the other ranks to write its last checkpoint
                worker_loop(config, world)
        yield None if world.rank else world


def stop_workers(world: World) -> None:
    world.broadcast(None)


def worker_loop(config: RunConfig, world: World) -> None:
    """Build this rank's learner, and run the commands of rank 0 until it calls `stop_workers`."""
    next_command = heartbeat.idle()(world.broadcast)
    checkpoint = next_command()
    learner = _load(Learner, config, world, checkpoint and Path(checkpoint))
    while command := next_command():
        match command:
            case ["step", version]:
                learner.step(broadcast_groups(world), version)
                _release_memory(world)
            case ["cross_entropy"]:
                learner.cross_entropy(broadcast_groups(world))
            case ["compute_logprobs", *args]:
                learner.compute_logprobs(*args)
            case ["weights"]:
                learner.weights("cpu", torch.float32)
            case ["write_weights", folder, reader, dtype, files]:
                learner.exporter.write(Path(folder), reader, getattr(torch, dtype), files)
            case ["bucket", index, reader, dtype]:
                learner.exporter.bucket(index, reader, getattr(torch, dtype))
            case ["save_optimizer_state", folder]:
                learner.save_optimizer_state(Path(folder))


def broadcast_groups(world: World, groups: Sequence[AnyGroup] = ()) -> list[SerializedGroup]:
    """Return rank 0's groups on every rank. They are sent serialized, one by one, without their messages."""
    count = world.broadcast(len(groups))
    if world.rank:
        return [_receive_group(world) for _ in range(count)]
    serialized = list(map(as_serialized, groups))
    for group in serialized:
        metadata = group.metadata.model_copy(update={"messages": None})
        arrays = {name: rows for name, rows in group.arrays.items() if name != TEACHER_LOGPROBS}
        world.broadcast_bytes(SerializedGroup(metadata, arrays).to_bytes())
        teacher_rows = group.arrays.get(TEACHER_LOGPROBS, [])
        world.broadcast_bytes(safetensors.save({str(n): row for n, row in enumerate(teacher_rows)}))
    return serialized


def _receive_group(world: World) -> SerializedGroup:
    group, rows = SerializedGroup.read(world.broadcast_bytes()), safetensors.load(world.broadcast_bytes())
    teacher = {TEACHER_LOGPROBS: [rows[str(n)] for n in range(len(rows))]} if rows else {}
    return SerializedGroup(group.metadata, {**group.arrays, **teacher})


def _release_memory(world: World) -> None:
    """Free cached memory and wait for all ranks, so that a colocated server finds room when it wakes up."""
    torch.cuda.empty_cache()
    release_free_memory()
    world.barrier()


def _load(learner_class: type[Learner], config: RunConfig, world: World, checkpoint: Path | None) -> Learner:
    name, trainer = config.required_model(), config.trainer
    if world.world_size > 1 and world.device.type == "cuda":
        torch.cuda.set_device(world.device)  # or pinning memory would create a CUDA context on GPU 0

    def load(source: str, dtype: torch.dtype, load_in_4bit: bool = False) -> Any:
        if world.world_size == 1:
            return load_model(source, world.device, dtype, load_in_4bit)
        return open_model(source, dtype, piece_bytes(trainer), load_in_4bit)  # loaded once it is sharded

    require_trainable(name)
    if trainer.lora_rank:
        # Frozen weights need no fp32 copy.
        model = load(name, pick_dtype(trainer.dtype, world.device), trainer.load_in_4bit)
        add_adapter(model, trainer, name, config.seed)
        reference = model if trainer.kl_coef else None
    else:
        model = load(str(checkpoint or name), torch.float32)
        set_base(model, base_folder(name))  # not the checkpoint, which will be pruned
        reference = load(name, torch.float32) if trainer.kl_coef else None
    teacher = Teacher(config.teacher) if config.teacher.enabled else None
    if source := config.teacher.local_model:
        teacher = Teacher(config.teacher, load(source, pick_dtype(trainer.dtype, world.device)))
    learner = learner_class(model, trainer, reference, configured_window(config.inference), world, teacher)
    if trainer.lora_rank and checkpoint:
        checkpoints.load_adapter(checkpoint, model, piece_bytes(trainer))
    elif trainer.lora_rank and world.world_size > 1:
        init_adapter(model, config.seed)
    if checkpoint:
        checkpoints.load_optimizer(checkpoint, learner)
    release_free_memory()
    return learner
