"""Check Distaff's loss and gradient against TRL's, for each algorithm, importance sampling mode and for SFT.

TRL takes a whole step and saves its batch and gradient. Distaff then computes its own on that batch.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import MODEL
from common.groups import build_group
from safetensors.torch import load_file
from versus_trl import TRL_PYTHON, make_job, model_without_eos, run_trl

from distaff.sft_data import group_of_row
from envlib import Record, ScoredDataGroup
from envlib.config import RunConfig, TrainerConfig
from envlib.runtime.pretrained import encode, load_tokenizer, model_folder
from modellib.loading import load_model
from trainer.batching.samples import TrainingSample
from trainer.learner import Learner
from trainer.sft import supervised

LENGTHS, GROUP_SIZE, TEMPERATURE = [5, 24, 13, 9, 17, 3, 20, 11], 4, 0.8
REWARD_SCALE = 100
"""TRL adds 1e-4 to the rewards' standard deviation, and Distaff 1e-6. Large rewards make both negligible."""
TOLERANCE = 1e-4

# For each algorithm: the name of TRL's trainer, TRL's settings, and Distaff's settings.
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "grpo": ("GRPO", {"loss_type": "dapo"}, {}),
    "rloo": ("RLOO", {}, {"aggregation": "constant", "aggregation_constant": 1}),
    "dr_grpo": (
        "GRPO",
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"aggregation_constant": max(LENGTHS)},
    ),
    "gspo": ("GRPO", {"loss_type": "grpo", "importance_sampling_level": "sequence"}, {}),
    "cispo": ("GRPO", {"loss_type": "cispo", "epsilon_high": 5.0}, {}),
}
MISMATCH, LOW, HIGH = 0.3, 0.8, 1.25
"""In these modes, a token's rollout log-probability is off by `MISMATCH` times the sine of its id."""
MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
CASES |= {
    mode: (
        "GRPO",
        {"loss_type": "dapo", "vllm_importance_sampling_mode": mode}
        | {"vllm_importance_sampling_clip_min": LOW, "vllm_importance_sampling_clip_max": HIGH},
        {"algorithm": "grpo", "importance_sampling": mode, "importance_low": LOW, "importance_high": HIGH},
    )
    for mode in MODES
}


def chat(*texts: str) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CHATS = [
    chat("What is flax?", "A plant whose fibres are spun into linen."),
    chat("What is flax?", "A crop.", "And wool?", "The fleece of sheep, which is carded before it is spun."),
    [{"role": "system", "content": "Be brief."}, *chat("2 + 2?", "4", "Sure?", "Yes.", "Thanks", "Welcome!")],
    chat("Name a spindle's weight.", "The whorl."),
]
PARAMETERS = {"type": "object", "properties": {"fibre": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "price", "description": "Per kilo.", "parameters": PARAMETERS}}
]
CALL = {"type": "function", "function": {"name": "price", "arguments": {"fibre": "flax"}}}
TOOL_CHAT = [
    *chat("What does flax cost?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "price", "content": "3"},
    {"role": "assistant", "content": "It costs 3 a kilo."},
]


def groups_of(job: dict[str, Any], completions: list[list[int]]) -> list[ScoredDataGroup]:
    groups = []
    for number, text in enumerate(job["prompts"]):
        prompt = encode(load_tokenizer(job["model"]), text)
        members = slice(number * GROUP_SIZE, (number + 1) * GROUP_SIZE)
        samples = [(prompt, completion) for completion in completions[members]]
        groups.append(build_group(samples, job["rewards"][members], temperature=TEMPERATURE))
    return groups


def with_mismatch(learner: Learner, sample: TrainingSample) -> TrainingSample:
    tokens = [*sample.input_ids.tolist(), int(sample.targets[-1])]
    exact = learner.compute_logprobs(tokens, int(sample.loss_positions[0]) + 1, TEMPERATURE)
    return replace(sample, rollout_logprobs=(exact + MISMATCH * np.sin(sample.targets)).astype(np.float32))


def supervised_runs(scratch: Path) -> dict[str, dict[str, Any]]:
    """The model's own template has no tools, so the rows with tools use Qwen2.5's, which TRL ships."""
    with_tools = shutil.copytree(model_folder(MODEL), scratch / "with_tools", copy_function=_link)
    (template,) = TRL_PYTHON.parents[1].glob("lib/*/site-packages/trl/chat_templates/qwen2_5.jinja")
    _link(template, with_tools / "chat_template.jinja")
    tool_rows = [{"messages": messages, "tools": TOOLS} for messages in (TOOL_CHAT, CHATS[1])]
    return {
        "sft": {"model": MODEL, "rows": [{"messages": messages} for messages in CHATS]},
        "sft with tools": {"model": str(with_tools), "rows": tool_rows},
    }


def _link(source: Path | str, link: Path | str) -> None:
    Path(link).symlink_to(Path(source).resolve())


def distaff_step(
    name: str, job: dict[str, Any], run: dict[str, Any], step: dict[str, Any]
) -> tuple[Any, float, str]:
    """Return the model with its gradient, the loss, and the share of tokens outside the importance bounds."""
    model = load_model(run.get("model", job["model"]), torch.device("cpu"), torch.float32)
    if run["trainer"] == "SFT":
        learner, tokenizer = Learner(model, supervised(RunConfig()).trainer), load_tokenizer(run["model"])
        samples = learner.samples([group_of_row(tokenizer, Record(name, row), {}) for row in run["rows"]])
    else:
        learner = Learner(model, TrainerConfig.model_validate({"algorithm": name} | CASES[name][2]))
        samples = learner.samples(groups_of(job, step["replies"]))
        samples = [with_mismatch(learner, sample) for sample in samples] if name in MODES else samples
    total, metrics = learner.backward(samples, 0)
    loss, means = total.item(), metrics.result(learner.world)[0]
    if name == "rloo":
        # TRL has one ratio for a sequence, and so counts its advantage once, not once for each token.
        loss += sum(float(s.advantage) * s.weight * (len(s.loss_positions) - 1) for s in samples)
    outside = means.get("train/importance_masked", means.get("train/importance_truncated"))
    return model, loss, f"{outside:.0%}" if name in MODES else ""


def main(scratch: Path) -> None:
    job = make_job(model_without_eos(scratch), [40, 25], LENGTHS, GROUP_SIZE)
    job["rewards"] = [REWARD_SCALE * reward for reward in job["rewards"]]
    shared = {"per_device_train_batch_size": 4, "temperature": TEMPERATURE, "max_grad_norm": 0}
    runs: dict[str, dict[str, Any]] = {
        name: {"trainer": trainer, "settings": shared | settings}
        | ({"mismatch": MISMATCH} if name in MODES else {})
        for name, (trainer, settings, _) in CASES.items()
    }
    sft_settings = {"trainer": "SFT", "settings": {"assistant_only_loss": True, "max_grad_norm": 0}}
    runs |= {name: run | sft_settings for name, run in supervised_runs(scratch).items()}
    job["runs"] = [run | {"gradient_file": str(scratch / name)} for name, run in runs.items()]
    print(
        "| objective | loss, TRL | loss, Distaff | gradients differ by | outside the bounds |\n"
        + "|---" * 5
        + "|"
    )
    norm, failures = torch.nn.utils.get_total_norm, []
    for (name, run), (step,) in zip(runs.items(), run_trl(job, scratch)[0], strict=True):
        (model, loss, outside), trl_gradient = distaff_step(name, job, run, step), load_file(scratch / name)
        errors = [weight.grad - trl_gradient[key] for key, weight in model.named_parameters()]
        difference = norm(errors) / norm(list(trl_gradient.values()))
        print(f"| `{name}` | {step['loss']:.6f} | {loss:.6f} | {difference:.0e} | {outside} |", flush=True)
        if not (difference < TOLERANCE and abs(loss - step["loss"]) < TOLERANCE):
            failures.append(name)
    sys.exit(f"these objectives differ from TRL's: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
