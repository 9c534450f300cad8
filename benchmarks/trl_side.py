"""TRL's half of the comparisons. It runs in TRL's own environment: `python trl_side.py JOB.json RESULT.json`.

A job has a model, prompts, the length of each reply, and a list of runs, each with TRL's settings.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from safetensors.torch import save_file
from transformers import LogitsProcessorList, TrainerCallback

PLAIN: dict[str, Any] = {
    "use_cpu": True,
    "gradient_checkpointing": False,
    "dataloader_pin_memory": False,
    "logging_steps": 1,
    "pad_to_multiple_of": None,  # its default, 128, is for cuDNN
}
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "shuffle_dataset": False}


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Gives the rewards, makes each reply as long as the job says, and keeps what happened in each step."""

    def __init__(self, job: dict[str, Any], gradient_file: str | None) -> None:
        self.steps: list[dict[str, Any]] = []
        self._job, self._gradient_file = job, gradient_file

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.steps[-1]["replies"] = completion_ids
        return self._job["rewards"]

    def control(self, model: Any) -> None:
        generate, end = model.generate, model.generation_config.eos_token_id
        lengths = torch.tensor(self._job["lengths"])

        def timed(input_ids: torch.Tensor, **options: Any) -> Any:
            def end_on_time(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                last = lengths == ids.shape[1] - input_ids.shape[1] + 1
                logits[:, end] = torch.where(last, 1e4, -torch.inf)
                return logits

            began = time.perf_counter()
            result = generate(input_ids, logits_processor=LogitsProcessorList([end_on_time]), **options)
            self.steps[-1]["sample"] = time.perf_counter() - began
            return result

        model.generate = timed

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({})
        self._began = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self._gradient_file:
            save_file({name: one.grad for name, one in model.named_parameters()}, self._gradient_file)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["step"] = time.perf_counter() - self._began

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        self.steps[-1].setdefault("loss", logs.get("loss"))


def train(job: dict[str, Any], run: dict[str, Any], scratch: Path) -> list[dict[str, Any]]:
    kind, recorder = run.get("trainer", "GRPO"), Recorder(job, run.get("gradient_file"))
    rows, settings = len(job["lengths"]), run["settings"]
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(scratch),
        model_init_kwargs={"dtype": "float32"},
        bf16=job.get("dtype") == "bfloat16",
        max_steps=len(job["prompts"]) * job["group_size"] // rows,
        num_generations=job["group_size"],
        gradient_accumulation_steps=rows // settings["per_device_train_batch_size"],
        max_completion_length=max(job["lengths"]),
        lr_scheduler_type="constant",
        **PLAIN | QUIET | {"beta": 0.0, "learning_rate": 1e-6} | settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=job["model"],
        reward_funcs=recorder.reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": job["prompts"]}),
        callbacks=[recorder],
    )
    recorder.control(trainer.model)
    trainer.train()
    return recorder.steps


if __name__ == "__main__":
    job, result = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    result.write_text(json.dumps([train(job, run, result.parent) for run in job["runs"]]))
