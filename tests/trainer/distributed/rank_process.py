"""One rank of several. It trains each case of a file in turn, as the loop would, and saves checkpoints."""

import contextlib
import json
import sys
from pathlib import Path

from envlib.config import RunConfig, TrainerConfig
from envlib.storage.run_dir import list_checkpoints
from envlib.types.serialization import SerializedGroup
from tests.support import ROOT, awkward_groups, started, tiny_tokenizer
from trainer.checkpoint import save_load as checkpoints
from trainer.distributed.rank_info import RankInfo
from trainer.distributed.world import World, init_distributed
from trainer.teacher import TEACHER_LOGPROBS
from trainer.workers import build_learner, stop_workers, worker_loop

PROBE = list(range(5, 16))


def run_ranks(module, folder, size, device):
    """Start a module such as this one as every rank, and wait for them all to succeed."""
    logs = [folder / f"rank-{rank}.log" for rank in range(size)]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                started(sys.executable, "-m", module, folder, n, size, device, cwd=ROOT, log=log)
            )
            for n, log in enumerate(logs)
        ]
        statuses = [process.wait(timeout=500) for process in processes]
    assert not any(statuses), "\n".join(log.read_text()[-4000:] for log in logs)


def batch(step, lone_sample):
    groups = awkward_groups(step)
    if lone_sample:  # the other ranks get nothing
        for field in ("tokens", "masks", "scores", "inference_logprobs", "messages", "episodes", "versions"):
            groups[0][field] = groups[0][field][:1]
    return groups[:1] if lone_sample else groups


def scored(group):
    """As a served teacher returns a group, with made-up values."""
    serialized = SerializedGroup.of(group)
    rows = [-(tokens % 7).astype("float32") for tokens in serialized.arrays["tokens"]]
    return SerializedGroup(serialized.metadata, serialized.arrays | {TEACHER_LOGPROBS: rows})


def train(config, world, run_dir, steps):
    """From the last checkpoint, if there is one. The third step has a single sample."""
    latest = next(reversed(list_checkpoints(run_dir)), None)
    learner, lines = build_learner(config, world, latest), []
    for step in range(checkpoints.read_step(latest, "tiny", lora(config)) if latest else 0, steps):
        probe = {f"probe/{n}": value for n, value in enumerate(learner.compute_logprobs(PROBE, 1, 1.0))}
        groups = batch(step, lone_sample=step == 2)
        lines.append(
            probe | learner.step(list(map(scored, groups)) if config.teacher.base_url else groups, step)
        )
        checkpoints.save(run_dir, step + 1, "tiny", learner, tiny_tokenizer())
    return lines


def lora(config):
    return checkpoints.lora_settings(config.trainer)


if __name__ == "__main__":
    folder, rank, size, device = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    with init_distributed(
        TrainerConfig(ranks=size, device=device), RankInfo(rank, rank, f"file://{folder}/rendezvous")
    ) as world:
        for name, values in json.loads((folder / "cases.json").read_text()).items():
            config = RunConfig.model_validate(values)
            world = World(world.device, rank, size, config.trainer.tensor_parallel)
            if rank:
                worker_loop(config, world)
            else:
                (folder / f"{name}.json").write_text(json.dumps(train(config, world, folder / name, 3)))
                stop_workers(world)
