"""Saving and loading checkpoints: Hugging Face model or adapter folders, with the training state added."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from envlib.runtime.errors import DistaffError, first_line
from envlib.storage.files import commit
from envlib.storage.run_dir import checkpoint_path, checkpoint_step, list_checkpoints
from envlib.types.protocol import DataCursor
from modellib.checkpoints.adapters import PREFIX, name_in_file
from modellib.checkpoints.multimodal import base_of
from modellib.tensor_files import stored_tensors
from trainer.checkpoint.integrity import STATE, checksums, read_state
from trainer.distributed.dtensor import load_shard
from trainer.learner import Learner
from trainer.model.lora import ADAPTER_FILE, adapter_parameters, lora_settings
from trainer.model.weight_export import FILE_BYTES
from trainer.oom import DEFAULT_PIECE_BYTES, piece_bytes
from trainer.optimizer import load_optimizer_state, optimizer_state_files

FORMAT = 1
ADAPTER_FORMAT = 2
"""The checkpoint holds a LoRA adapter instead of the model, and its state has the key `lora`."""
SPLIT_FORMAT = 3
"""The optimizer state has 8 bits or one file for each rank, as `optimizer_bits` and `optimizer_files` say."""
BASE_FORMAT = 4
"""The adapter belongs on a 4-bit base, or names its layers as a multimodal base does."""
OPTIMIZER = "optimizer"  # a subfolder, because model loaders read every top-level .safetensors file
RANDOM = "random_state.json"
SCHEDULE = {"learning_rate", "warmup_steps", "lr_decay", "lr_floor", "steps"}


def read_step(checkpoint: Path, model_name: str | None, lora: dict[str, Any] | None = None) -> int:
    """Return a checkpoint's step, after checking that it has this model and these LoRA settings.

    `model_name` is `None` if the model has been identified by its contents.
    """
    try:
        state = read_state(checkpoint)
        if model_name not in (None, state["model"]):
            raise DistaffError(
                f"{checkpoint} was trained from '{state['model']}', but model is now '{model_name}'. "
                "Give another --run-dir"
            )
        saved, current = (settings or {"lora_rank": 0} for settings in (state.get("lora"), lora))
        if changed := [key for key in current if saved.get(key, current[key]) != current[key]]:
            raise DistaffError(
                f"{checkpoint} was trained with trainer.{changed[0]} {saved[changed[0]]}, which is now "
                f"{current[changed[0]]}. Change it back, or give another --run-dir"
            )
        return int(state["step"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(checkpoint, error) from None


def read_data_cursors(checkpoint: Path) -> dict[str, DataCursor]:
    """Return each environment's position in its data at the time of the checkpoint."""
    return {name: DataCursor(**cursor) for name, cursor in read_state(checkpoint).get("places", {}).items()}


def schedule_changes(checkpoint: Path, learner: Learner) -> list[str]:
    """Describe each key of the learning rate schedule that has changed since the checkpoint.

    The learning rate depends only on the step and these keys, so there is no scheduler state to restore.
    """
    current, saved = learner.config.model_dump(), read_state(checkpoint).get("schedule", {})
    keys = sorted(saved.keys() & (SCHEDULE - {"steps"} if current["lr_decay"] == "constant" else SCHEDULE))
    changed = (key for key in keys if saved[key] != current[key])
    return [f"trainer.{key} was {saved[key]} and is now {current[key]}" for key in changed]


def load_adapter(checkpoint: Path, model: Any, piece_size: int = DEFAULT_PIECE_BYTES) -> None:
    """Load this rank's shard of the adapter into a model that has a new adapter with the same settings."""
    try:
        tensors = stored_tensors([checkpoint / ADAPTER_FILE])
        # Before `BASE_FORMAT`, an adapter had the text model's own names.
        tensors = {name_in_file(model, key.removeprefix(PREFIX)): tensors[key] for key in tensors} | tensors
        for name, parameter in adapter_parameters(model).items():
            load_shard(parameter, tensors[name], piece_size)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise _damaged(checkpoint, error) from None


def load_optimizer(checkpoint: Path, learner: Learner) -> None:
    """Restore the optimizer state and the random state, however many ranks saved them."""
    state = read_state(checkpoint)
    if (bits := state.get("optimizer_bits", 32)) != _bits(learner):
        raise DistaffError(
            f"{checkpoint} has {bits}-bit optimizer state, but trainer.optimizer is now "
            f"{learner.config.optimizer}. Change it back, or give another --run-dir"
        )
    try:
        files = optimizer_state_files(checkpoint / OPTIMIZER, state.get("optimizer_files", 1))
        load_optimizer_state(files, learner.model, learner.optimizer, piece_bytes(learner.config))
        if (checkpoint / RANDOM).exists():
            _set_random_state(json.loads((checkpoint / RANDOM).read_bytes()), learner.world.device)
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(checkpoint, error) from None


def save(
    run_dir: Path,
    step: int,
    model_name: str,
    learner: Learner,
    tokenizer: Any,
    cursors: dict[str, DataCursor] | None = None,
) -> None:
    """Write the checkpoint of `step` atomically: its folder gets its name only once all of it is on disk."""
    final = checkpoint_path(run_dir, step)
    partial = final.with_name(".partial")
    state = {
        "step": step,
        "model": model_name,
        "weight_version": step,
        "schedule": learner.config.model_dump(include=SCHEDULE),
        "places": {name: cursor.model_dump() for name, cursor in (cursors or {}).items()},
    }
    shutil.rmtree(partial, ignore_errors=True)
    try:
        _write(partial, learner, tokenizer, state)
        commit(partial, final)
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)  # the other processes need the disk space
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        earlier = list_checkpoints(run_dir)
        raise DistaffError(
            f"the checkpoint {final} could not be written: {first_line(error)}. Free some space, or lower "
            f"trainer.keep_checkpoints. The run resumes from {earlier[-1] if earlier else 'the start'}"
        ) from None


def prune(run_dir: Path, keep: int, best: int | None = None) -> None:
    """Delete all checkpoints but the newest `keep`, and that of the step `best`."""
    for checkpoint in (path for path in list_checkpoints(run_dir)[:-keep] if checkpoint_step(path) != best):
        # Rename it first, so that a crash cannot leave a half-deleted checkpoint under a valid name.
        trash = checkpoint.with_name(".pruned")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(trash))


def _write(folder: Path, learner: Learner, tokenizer: Any, state: dict[str, Any]) -> None:
    """Write a checkpoint's files, in the oldest format that can represent it."""
    lora, device = lora_settings(learner.config), learner.world.device
    (folder / OPTIMIZER).mkdir(parents=True)
    learner.save_optimizer_state(folder / OPTIMIZER)
    if lora:
        learner.exporter.write(folder, "adapter", torch.float32)
    else:
        learner.exporter.save_model(folder, torch.float32, FILE_BYTES)
    tokenizer.save_pretrained(folder)
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    states = {"cpu": torch.get_rng_state()} | on_gpu
    (folder / RANDOM).write_text(json.dumps({name: rng.tolist() for name, rng in states.items()}))
    header: dict[str, Any] = {"format": ADAPTER_FORMAT, "lora": lora} if lora else {"format": FORMAT}
    bits, files = _bits(learner), learner.world.world_size
    if files > 1 or bits == 8:
        header |= {"format": SPLIT_FORMAT, "optimizer_bits": bits, "optimizer_files": files}
    header["multimodal"] = base_of(learner.model) is not None
    if lora and (header["multimodal"] or learner.config.load_in_4bit):
        header["format"] = BASE_FORMAT
    (folder / STATE).write_text(json.dumps(header | state | {"checksums": checksums(folder)}))


def _set_random_state(saved: dict[str, list[int]], device: torch.device) -> None:
    states = {name: torch.tensor(state, dtype=torch.uint8) for name, state in saved.items()}
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


def _bits(learner: Learner) -> int:
    return 32 if learner.config.optimizer == "adamw" else 8


def _damaged(checkpoint: Path, error: Exception) -> DistaffError:
    return DistaffError(
        f"the checkpoint {checkpoint} is damaged ({first_line(error)}). "
        "Move it away to resume from the previous checkpoint"
    )
