"""Check Distaff's loss and gradient against TRL's, for each algorithm.

TRL takes a whole step and saves its batch and gradient. Distaff then computes its own on that batch.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common.groups import build_group
from safetensors.torch import load_file
from versus_trl import make_job, model_without_eos, run_trl

from envlib import ScoredDataGroup
from envlib.config import TrainerConfig
from envlib.runtime.pretrained import encode, load_tokenizer
from modellib.loading import load_model
from trainer.learner import Learner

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


def groups_of(job: dict[str, Any], completions: list[list[int]]) -> list[ScoredDataGroup]:
    groups = []
    for number, text in enumerate(job["prompts"]):
        prompt = encode(load_tokenizer(job["model"]), text)
        members = slice(number * GROUP_SIZE, (number + 1) * GROUP_SIZE)
        samples = [(prompt, completion) for completion in completions[members]]
        groups.append(build_group(samples, job["rewards"][members], temperature=TEMPERATURE))
    return groups


def main(scratch: Path) -> None:
    job = make_job(model_without_eos(scratch), [40, 25], LENGTHS, GROUP_SIZE)
    job["rewards"] = [REWARD_SCALE * reward for reward in job["rewards"]]
    shared = {"per_device_train_batch_size": 4, "temperature": TEMPERATURE, "max_grad_norm": 0}
    job["runs"] = [
        {"trainer": trainer_name, "settings": shared | settings, "gradient_file": str(scratch / name)}
        for name, (trainer_name, settings, _) in CASES.items()
    ]
    print("| algorithm | loss, TRL | loss, Distaff | gradients differ by |\n|---|---|---|---|")
    norm, failures = torch.nn.utils.get_total_norm, []
    for (name, (_, _, settings)), (step,) in zip(CASES.items(), run_trl(job, scratch)[0], strict=True):
        model = load_model(job["model"], torch.device("cpu"), torch.float32)
        learner = Learner(model, TrainerConfig.model_validate({"algorithm": name} | settings))
        samples = learner.samples(groups_of(job, step["replies"]))
        loss, trl_gradient = learner.backward(samples, 0)[0].item(), load_file(scratch / name)
        if name == "rloo":
            # TRL has one ratio for a sequence, and so counts its advantage once, not once for each token.
            loss += sum(
                float(sample.advantage) * sample.weight * (len(sample.loss_positions) - 1)
                for sample in samples
            )
        errors = [weight.grad - trl_gradient[key] for key, weight in model.named_parameters()]
        difference = norm(errors) / norm(list(trl_gradient.values()))
        print(f"| `{name}` | {step['loss']:.6f} | {loss:.6f} | {difference:.0e} |", flush=True)
        if not (difference < TOLERANCE and abs(loss - step["loss"]) < TOLERANCE):
            failures.append(name)
    sys.exit(f"these algorithms differ from TRL's: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
