"""Measure the held-out KL from each checkpoint of a distillation run to its teacher, and plot it.

This uses transformers alone. Each checkpoint samples its own completions, and KL(policy || teacher) is summed
over the whole vocabulary at each of their tokens.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from curve import new_figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from distaff.environments import load_with_env_files, resolve_environments
from envlib.storage.run_dir import CONFIG, checkpoint_step, list_checkpoints, read_metrics

SAMPLES = 4


@torch.no_grad()
def prompt_kl(policy: Any, teacher: Any, prompt: torch.Tensor, max_tokens: int, temperature: float) -> float:
    """Return the mean KL per token over `SAMPLES` completions of one prompt."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    ids = policy.generate(prompt, max_new_tokens=max_tokens, num_return_sequences=SAMPLES, **sampling)
    completions = ids[:, prompt.shape[1] :]
    ours, theirs = (
        (model(ids[:, :-1], logits_to_keep=completions.shape[1]).logits / temperature).log_softmax(-1)
        for model in (policy, teacher)
    )
    ends = (completions == policy.generation_config.eos_token_id).int()
    sampled = ends.cumsum(1) - ends == 0
    return float((ours.exp() * (ours - theirs)).sum(-1)[sampled].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="a run whose tasks are prompts")
    parser.add_argument("--out", type=Path, default=Path("docs/distill.png"))
    args = parser.parse_args()
    config = load_with_env_files(str(args.run / CONFIG), [])
    (env,) = resolve_environments(config).values()
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    chats = [[{"role": "user", "content": task}] for task in env.cls(env.config).tasks("eval")]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats
    ]
    teacher = AutoModelForCausalLM.from_pretrained(config.teacher.model, dtype=torch.float32)
    models = {0: config.model} | {checkpoint_step(path): str(path) for path in list_checkpoints(args.run)}
    means, errors = [], []
    for step, name in models.items():
        torch.manual_seed(0)
        policy, sampling = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), env.config
        values = [
            prompt_kl(policy, teacher, p["input_ids"], sampling.max_tokens, sampling.temperature)
            for p in prompts
        ]
        means.append(fmean(values))
        errors.append(stdev(values) / len(values) ** 0.5)
        print(
            f"step {step}: {means[-1]:.3f} ± {errors[-1]:.3f} nats per token, on {len(values)} prompts",
            flush=True,
        )
    figure, (training, held_out) = new_figure(
        ["Training KL, sampled estimate", "Held-out KL, ± one standard error"]
    )
    lines = [line for line in read_metrics(args.run) if "train/teacher_kl" in line]
    training.plot([line["step"] for line in lines], [line["train/teacher_kl"] for line in lines])
    held_out.errorbar(list(models), means, errors, marker="o", markersize=3)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
