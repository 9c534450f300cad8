"""The trainer alone, on random tokens: one long row, and a batch beside one of ten times its size.

Each case has a process of its own, so that its peak memory is its own.
"""

import os
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in the trainer's process

import torch

from envlib import ScoredDataGroup
from envlib.config import TrainerConfig
from modellib.heap import release_free_memory
from modellib.loading import load_model
from trainer.learner import Learner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MICRO_BATCH_TOKENS = 512

# Groups, a prompt's tokens, and the replies'.
CASES = {
    "row": (1, 7168, [1024, 1]),
    "batch": (2, 256, [32] * 8),
    "tenfold": (20, 256, [32] * 8),
}


def batch_of(groups: int, prompt_length: int, replies: list[int]) -> list[ScoredDataGroup]:
    rng, batch = random.Random(0), []
    for _ in range(groups):
        prompt, *rest = (rng.choices(range(100, 40_000), k=count) for count in [prompt_length, *replies])
        tokens, masks = ([start + reply for reply in rest] for start in (prompt, [-100] * prompt_length))
        batch.append(ScoredDataGroup(tokens=tokens, masks=masks, scores=[rng.random() for _ in rest]))
    return batch


def run(name: str) -> str:
    model = load_model(MODEL, torch.device("cpu"), torch.float32)
    learner = Learner(model, TrainerConfig(micro_batch_tokens=MICRO_BATCH_TOKENS))
    learner.step(batch_of(1, 16, [4, 4]), 0)  # from here on the optimiser's state takes its room
    release_free_memory()
    began = time.perf_counter()
    learner.step(batch_of(*CASES[name]), 1)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    groups, prompt, replies = CASES[name]
    return f"| {name} | {groups * (prompt + sum(replies)):,} | {seconds:.1f} | {peak:.2f} |"


if __name__ == "__main__":
    print("| case | tokens | seconds | peak GiB |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for line in pool.map(run, sys.argv[1:] or CASES):
            print(line, flush=True)
