"""Checkpoints. Each is a Hugging Face model or adapter folder, with the optimiser's state and the step."""

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from envlib.errors import DistaffError, first_line
from envlib.rundir import checkpoint_path, list_checkpoints
from trainer.lora import ADAPTER_FILE, adapter_tensors, save_adapter

FORMAT = 1
ADAPTER_FORMAT = 2
"""It holds a LoRA adapter in place of the model, and its state has the key `lora`."""
STATE = "trainer_state.json"
OPTIMIZER = (
    "optimizer/state.safetensors"  # in a folder, as model loaders read every .safetensors beside theirs
)


def read_step(checkpoint: Path, model_name: str, lora: dict[str, Any] | None = None) -> int:
    try:
        state = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
        if state["format"] > ADAPTER_FORMAT:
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


def load_optimizer(checkpoint: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    """Restores the moments. The learning rate and the other settings stay the config's."""
    try:
        tensors = load_file(checkpoint / OPTIMIZER)
    except (OSError, SafetensorError) as error:
        raise _damaged(checkpoint, error) from None
    ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {id(parameter): number for number, parameter in enumerate(ordered)}
    state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, _, part = key.rpartition("/")
        state[numbers[id(model.get_parameter(name))]][part] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})


def save(
    run_dir: Path,
    step: int,
    model_name: str,
    model: Any,
    tokenizer: Any,
    optimizer: torch.optim.Optimizer,
    lora: dict[str, Any] | None = None,
) -> None:
    """The folder gets its name only once all of it is on disk."""
    final = checkpoint_path(run_dir, step)
    partial = final.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    (partial / OPTIMIZER).parent.mkdir(parents=True)
    moments = {
        f"{name}/{part}": tensor
        for name, parameter in model.named_parameters()
        for part, tensor in optimizer.state.get(parameter, {}).items()
    }
    try:
        if lora:
            save_adapter(model, partial)
        else:
            model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        save_file(moments, partial / OPTIMIZER)
    except SafetensorError as error:
        raise DistaffError(f"the checkpoint {final} could not be written: {error}") from None
    kind = {"format": ADAPTER_FORMAT, "lora": lora} if lora else {"format": FORMAT}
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
