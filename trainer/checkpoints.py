"""Checkpoints. Each is a Hugging Face model or adapter folder, with the optimiser's state and the step."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from envlib.errors import DistaffError, first_line
from envlib.rundir import checkpoint_path, list_checkpoints
from trainer.learner import Learner
from trainer.lora import ADAPTER_FILE, adapter_tensors, lora_settings, save_adapter
from trainer.optimizer import load_moments, moment_files
from trainer.sharding import full_state

FORMAT = 1
ADAPTER_FORMAT = 2
"""It holds a LoRA adapter in place of the model, and its state has the key `lora`."""
SPLIT_FORMAT = 3
"""Its optimiser has 8 bits, or a file for each rank: see the keys `optimizer_bits` and `optimizer_files`."""
STATE = "trainer_state.json"
OPTIMIZER = "optimizer"  # a folder, as model loaders read every .safetensors beside theirs


def read_step(checkpoint: Path, model_name: str, lora: dict[str, Any] | None = None) -> int:
    try:
        state = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
        if state["format"] > SPLIT_FORMAT:
            raise DistaffError(
                f"{checkpoint} has format {state['format']}, which is newer than this Distaff. Upgrade it"
            )
        if state["model"] != model_name:
            raise DistaffError(
                f"{checkpoint} was trained from '{state['model']}', but model is now '{model_name}'. "
                "Give another --run-dir"
            )
        before, now = (settings or {"lora_rank": 0} for settings in (state.get("lora"), lora))
        if changed := [key for key in now if before.get(key, now[key]) != now[key]]:
            raise DistaffError(
                f"{checkpoint} was trained with trainer.{changed[0]} {before[changed[0]]}, which is now "
                f"{now[changed[0]]}. Change it back, or give another --run-dir"
            )
        return int(state["step"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(checkpoint, error) from None


def load_adapter(checkpoint: Path, model: Any) -> None:
    """Into a model that has a fresh adapter of the same settings."""
    try:
        tensors = load_file(checkpoint / ADAPTER_FILE)
        for name, parameter in adapter_tensors(model).items():
            parameter.copy_(tensors[name])
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise _damaged(checkpoint, error) from None


def load_optimizer(checkpoint: Path, learner: Learner) -> None:
    """Whatever the number of ranks that saved it."""
    state = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
    if (bits := state.get("optimizer_bits", 32)) != _bits(learner):
        raise DistaffError(
            f"{checkpoint} has an optimiser of {bits} bits, but trainer.optimizer is now "
            f"{learner.config.optimizer}. Change it back, or give another --run-dir"
        )
    try:
        files = moment_files(checkpoint / OPTIMIZER, state.get("optimizer_files", 1))
        load_moments(files, learner.model, learner.optimizer)
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError) as error:
        raise _damaged(checkpoint, error) from None


def save(run_dir: Path, step: int, model_name: str, learner: Learner, tokenizer: Any) -> None:
    """The folder gets its name only once all of it is on disk. It has the oldest format that can hold it."""
    final, lora = checkpoint_path(run_dir, step), lora_settings(learner.config)
    partial = final.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    (partial / OPTIMIZER).mkdir(parents=True)
    try:
        learner.save_moments(partial / OPTIMIZER)
        (save_adapter if lora else _save_model)(learner.model, learner.weights("cpu", torch.float32), partial)
        tokenizer.save_pretrained(partial)
    except SafetensorError as error:
        raise DistaffError(f"the checkpoint {final} could not be written: {error}") from None
    kind: dict[str, Any] = {"format": ADAPTER_FORMAT, "lora": lora} if lora else {"format": FORMAT}
    if learner.ranks.size > 1 or _bits(learner) == 8:
        kind |= {
            "format": SPLIT_FORMAT,
            "optimizer_bits": _bits(learner),
            "optimizer_files": learner.ranks.size,
        }
    (partial / STATE).write_text(json.dumps(kind | {"step": step, "model": model_name}))
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    partial.rename(final)
    _sync(final.parent)


def prune(run_dir: Path, keep: int) -> None:
    for old in list_checkpoints(run_dir)[:-keep]:
        # Renamed first, so that a crash cannot leave half a checkpoint under a whole one's name.
        doomed = old.with_name(".pruned")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(old.rename(doomed))


def _save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    model.save_pretrained(folder, state_dict=full_state(model, weights))


def _bits(learner: Learner) -> int:
    return 32 if learner.config.optimizer == "adamw" else 8


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damaged(checkpoint: Path, error: Exception) -> DistaffError:
    return DistaffError(
        f"the checkpoint {checkpoint} is damaged ({first_line(error)}). "
        "Move it away to resume from the one before"
    )
