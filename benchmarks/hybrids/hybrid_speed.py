"""Time hybrid models on a CPU: a step on the prefix tree against padded rows, and decoding by context length.

The models have random weights, three recurrent layers and one attention layer. The vocabulary is small, so
that the padded rows do not lose their time in the LM head. Each line of the output is JSON for one family.
"""

import argparse
import json
import queue
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for `common`

import torch
import transformers
from common.groups import build_group
from tokenizers import Tokenizer
from tokenizers.models import BPE

from envlib.config import TrainerConfig
from modellib.onednn import use_onednn
from server.inference.engine import Engine
from server.inference.sequence import OutputDelta, SamplingParams, Sequence
from trainer.learner import Learner

GROUP_SIZE, VOCABULARY, DECODED_TOKENS = 8, 4096, 24
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32768,
}
LINEAR = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 1536}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": LINEAR | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "lfm2": {"layer_types": ["conv"] * 3 + ["full_attention"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": LINEAR | DENSE | {"mamba_n_heads": 16, "mamba_d_state": 128, "mamba_chunk_size": 64},
}


def random_model(family: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    use_onednn(model)
    return model


def random_ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def time_steps(family: str, prompt_tokens: int, repeats: int) -> dict[str, Any]:
    """Time whole steps on one group, whose completions have 32 to 88 tokens."""
    samples = [[random_ids(prompt_tokens, 0), random_ids(32 + 8 * n, 1 + n)] for n in range(GROUP_SIZE)]
    group = build_group(samples, [float(n) for n in range(GROUP_SIZE)])
    learners = {
        name: Learner(random_model(family), TrainerConfig(prefix_tree=name == "tree", learning_rate=0))
        for name in ("tree", "padded")
    }
    seconds: dict[str, list[float]] = {name: [] for name in learners}
    norms = {}
    for _ in range(repeats):
        for name, learner in learners.items():  # alternate, so that other load on the machine slows both
            began = time.perf_counter()
            norms[name] = learner.step([group], version=0)["train/grad_norm"]
            seconds[name].append(round(time.perf_counter() - began, 2))
    return {
        "tree_seconds": seconds["tree"],
        "padded_seconds": seconds["padded"],
        "speedup": round(median(seconds["padded"]) / median(seconds["tree"]), 1),
        "gradient_norm_ratio": round(norms["tree"] / norms["padded"], 6),
    }


class ForwardTimer:
    """Records the milliseconds of each forward pass, and how many of them were spent in attention."""

    def __init__(self, model: Any) -> None:
        self.times: dict[str, list[float]] = {"total": [], "attention": []}
        self._began: dict[str, float] = {}
        for name, module in [("total", model), ("attention", model.base_model.layers[-1].self_attn)]:
            module.register_forward_pre_hook(lambda *_, name=name: self._start(name))
            module.register_forward_hook(lambda *_, name=name: self._stop(name))

    def _start(self, name: str) -> None:
        self._began[name] = time.perf_counter()

    def _stop(self, name: str) -> None:
        self.times[name].append(1000 * (time.perf_counter() - self._began[name]))


def time_decoding(family: str, contexts: list[int], repeats: int) -> dict[str, Any]:
    """Time the embedded server's decoding steps for one group, after prompts of each length."""
    timer = ForwardTimer(model := random_model(family))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
    sampling = SamplingParams(max_tokens=DECODED_TOKENS + 2)
    finished: queue.Queue[OutputDelta | Exception] = queue.Queue()
    steps: dict[int, list[tuple[float, float]]] = {context: [] for context in contexts}
    with closing(Engine(model, GROUP_SIZE, cache_bytes=2**31)) as engine:
        for context in contexts * repeats:
            prompt = random_ids(context, context)
            engine.submit(
                [Sequence(n, prompt, sampling, n, tokenizer, finished.put) for n in range(GROUP_SIZE)]
            )
            for _ in range(GROUP_SIZE):
                if isinstance(result := finished.get(), Exception):
                    raise result
            passes = list(zip(timer.times["total"], timer.times["attention"], strict=True))
            steps[context] += passes[-DECODED_TOKENS:]
    return {
        "decode_ms": {context: round(median(t for t, _ in times), 1) for context, times in steps.items()},
        "decode_ms_without_attention": {
            context: round(median(total - attention for total, attention in times), 1)
            for context, times in steps.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--prompt", type=int, default=1024, help="the shared prompt's tokens in a step")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 1024, 8192])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for family in args.families:
        figures = time_steps(family, args.prompt, args.repeats)
        figures |= time_decoding(family, args.contexts, args.repeats)
        print(json.dumps({"family": family} | figures), flush=True)


if __name__ == "__main__":
    main()
