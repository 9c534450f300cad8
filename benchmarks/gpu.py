"""The trainer's forward and backward pass as it ships, against padded, uncompiled rows.

The model has Qwen3-1.7B's shape and random weights, so this needs no network.
"""

import argparse
import gc
import random
import time
from statistics import median
from typing import Any

import torch
import transformers

from envlib import ScoredDataGroup
from envlib.config import TrainerConfig
from modellib.loading import pick_device
from trainer.learner import Learner

SHAPE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151936}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 1000}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}

# The tokens that a group of 8 shares, those that each prompt has to itself, and the range of the replies.
WORKLOADS = {
    "LongProc": (6144, 0, (256, 768)),
    "MemAgent, chunk first": (2150, 400, (100, 300)),
    "MemAgent, memory first": (100, 2450, (100, 300)),
    "punchline": (100, 0, (200, 2000)),
    "nothing shared": (0, 1024, (1024, 1024)),
}
WARM_UPS, REPEATS = 2, 3
LONGPROC_TARGET = 5


def group_of(shared: int, own: int, replies: tuple[int, int], shrink: int) -> ScoredDataGroup:
    rng = random.Random(0)

    def ids(count: int) -> list[int]:
        return rng.choices(range(1000), k=count // shrink)

    stem = ids(shared)
    rows = [(stem + ids(own), ids(rng.randint(*replies))) for _ in range(8)]
    return ScoredDataGroup(
        tokens=[prompt + reply for prompt, reply in rows],
        masks=[[-100] * len(prompt) + reply for prompt, reply in rows],
        scores=[rng.random() for _ in rows],
    )


def time_all(settings: dict[str, Any], tiny: bool) -> dict[str, tuple[float, float]]:
    """For each workload, the seconds and the peak GiB."""
    device, found = pick_device("auto"), {}
    config = transformers.Qwen3Config(**(TINY if tiny else SHAPE), **HEADS, tie_word_embeddings=True)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    learner = Learner(model, TrainerConfig(**settings))
    for name, workload in WORKLOADS.items():
        rows, seconds = learner.rows([group_of(*workload, shrink=32 if tiny else 1)]), []
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        for _ in range(WARM_UPS + REPEATS):
            began = time.perf_counter()
            learner.backward(rows, 0)[0].item()  # reading the loss waits for the device
            seconds.append(time.perf_counter() - began)
            model.zero_grad()
        found[name] = (
            median(seconds[WARM_UPS:]),
            torch.cuda.max_memory_allocated() / 2**30 if model.device.type == "cuda" else 0,
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if not (tiny or torch.cuda.is_available()):
        raise SystemExit("this needs a GPU with 80 GB. `--tiny` tries the script without one")
    # Its full logits need room, so the padded side gets smaller passes.
    padded = time_all({"prefix_tree": False, "compile": False, "micro_batch_tokens": 8192}, tiny)
    gc.collect()
    shipped = time_all({}, tiny)
    print(
        "| group | ms, padded | ms, as shipped | speed-up | GiB, padded | GiB, as shipped |\n"
        + "|---" * 6
        + "|"
    )
    ratios = {name: padded[name][0] / shipped[name][0] for name in WORKLOADS}
    for name, (slow, slow_gib), (fast, gib) in zip(WORKLOADS, padded.values(), shipped.values(), strict=True):
        times = f"{slow * 1e3:,.0f} | {fast * 1e3:,.0f} | {ratios[name]:.1f}"
        print(f"| {name} | {times} | {slow_gib:.0f} | {gib:.0f} |")
    met = "met" if ratios["LongProc"] >= LONGPROC_TARGET and min(ratios.values()) >= 1 else "NOT met"
    if not tiny:
        print(f"The target is {LONGPROC_TARGET} times on LongProc, and no group slower: {met}")


if __name__ == "__main__":
    main()
