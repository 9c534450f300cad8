"""TRL's side of the comparisons, run in TRL's virtual environment: `python trl_side.py JOB.json RESULT.json`.

A job has a model, prompts, the length of each completion, and a list of runs with TRL's settings for each.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset
from safetensors.torch import save_file
from transformers import LogitsProcessorList, TrainerCallback

CPU_SETTINGS: dict[str, Any] = {
    "use_cpu": True,
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "logging_steps": 1,
    "pad_to_multiple_of": None,  # the default of 128 is meant for cuDNN
}
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "shuffle_dataset": False}


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Supplies the job's rewards, and records the completions, times and loss of each step."""

    def __init__(self, job: dict[str, Any], gradient_file: str | None) -> None:
        self.steps: list[dict[str, Any]] = []
        self._job, self._gradient_file = job, gradient_file

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.steps[-1]["replies"] = completion_ids
        return self._job["rewards"]

    def fix_lengths(self, model: Any) -> None:
        """Wrap `model.generate` so that it is timed, and each completion has the job's length."""
        generate, eos_id = model.generate, model.generation_config.eos_token_id
        lengths = torch.tensor(self._job["lengths"])

        def timed_generate(input_ids: torch.Tensor, **options: Any) -> Any:
            def force_eos(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                last = lengths == ids.shape[1] - input_ids.shape[1] + 1
                logits[:, eos_id] = torch.where(last, 1e4, -torch.inf)
                return logits

            began = time.perf_counter()
            result = generate(input_ids, logits_processor=LogitsProcessorList([force_eos]), **options)
            self.steps[-1]["sample"] = time.perf_counter() - began
            return result

        model.generate = timed_generate

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({})
        self._began = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self._gradient_file:
            gradient = {name: weight.grad for name, weight in model.named_parameters()}
            save_file(gradient, self._gradient_file)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["step"] = time.perf_counter() - self._began

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        self.steps[-1].setdefault("loss", logs.get("loss"))


def report_mismatch(trainer: Any, mismatch: float) -> None:
    """Make TRL's loss treat the completions as vLLM's, with log-probabilities off by a known amount."""
    loss_of, logprobs_of = (
        getattr(trainer, f"_{name}") for name in ("compute_loss", "get_per_token_logps_and_entropies")
    )

    def compute_loss(model: Any, inputs: dict[str, Any]) -> Any:
        ids, mask = (
            torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], 1) for n in ("ids", "mask")
        )
        with torch.no_grad():
            exact = logprobs_of(model, ids, mask, inputs["completion_ids"].shape[1])[0]
        reported = exact + mismatch * inputs["completion_ids"].double().sin().float()
        with patch.object(trainer, "use_vllm", True):
            return loss_of(model, inputs | {"sampling_per_token_logps": reported})

    vars(trainer)["_compute_loss"] = compute_loss


def train_supervised(run: dict[str, Any], scratch: Path) -> list[dict[str, Any]]:
    """Take one step of `SFTTrainer` on all of the run's rows, in micro-batches of two."""
    recorder, settings = Recorder({}, run["gradient_file"]), CPU_SETTINGS | QUIET | run["settings"]
    config = trl.SFTConfig(
        output_dir=str(scratch),
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=len(run["rows"]) // 2,
        **settings,
    )
    rows = Dataset.from_list(run["rows"], on_mixed_types="use_json")
    trl.SFTTrainer(model=run["model"], args=config, train_dataset=rows, callbacks=[recorder]).train()
    return recorder.steps


def train(job: dict[str, Any], run: dict[str, Any], scratch: Path) -> list[dict[str, Any]]:
    if run.get("trainer") == "SFT":
        return train_supervised(run, scratch)
    trainer_name, recorder = run.get("trainer", "GRPO"), Recorder(job, run.get("gradient_file"))
    batch_size, settings = len(job["lengths"]), run["settings"]
    config = getattr(trl, f"{trainer_name}Config")(
        output_dir=str(scratch),
        model_init_kwargs={"dtype": "float32"},
        bf16=job.get("dtype") == "bfloat16",
        max_steps=len(job["prompts"]) * job["group_size"] // batch_size,
        num_generations=job["group_size"],
        gradient_accumulation_steps=batch_size // settings["per_device_train_batch_size"],
        max_completion_length=max(job["lengths"]),
        lr_scheduler_type="constant",
        **CPU_SETTINGS | QUIET | {"beta": 0.0, "learning_rate": 1e-6} | settings,
    )
    trainer = getattr(trl, f"{trainer_name}Trainer")(
        model=job["model"],
        reward_funcs=recorder.reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": job["prompts"]}),
        callbacks=[recorder],
    )
    recorder.fix_lengths(trainer.model)
    if "mismatch" in run:
        report_mismatch(trainer, run["mismatch"])
    trainer.train()
    return recorder.steps


if __name__ == "__main__":
    job, result = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    result.write_text(json.dumps([train(job, run, result.parent) for run in job["runs"]]))
