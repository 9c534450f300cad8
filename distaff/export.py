"""`distaff export`: writes a checkpoint as a folder that `from_pretrained` and vLLM can load."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from envlib.runtime.errors import DistaffError
from envlib.runtime.model_fingerprints import WEIGHTS, model_fingerprints
from envlib.runtime.pretrained import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    BASE_KEY,
    base_folder,
    is_adapter,
    model_folder,
    read_json,
)
from envlib.storage.changes import Inputs
from envlib.storage.files import commit
from envlib.storage.history import RUN, History
from envlib.storage.moves import relocated
from modellib.checkpoints.adapters import (
    BASE_QUANTIZATION,
    PREFIX,
    name_in_file,
    read_adapter,
    trained_in_4bit,
    write_adapter_config,
)
from modellib.checkpoints.model_config import is_multimodal, text_config
from modellib.deferred import PIECE_BYTES, open_model
from modellib.loading import absolute_name
from trainer.checkpoint.integrity import STATE, read_state
from trainer.checkpoint.save_load import OPTIMIZER, RANDOM
from trainer.checkpoint.selection import StepChoice, select_checkpoint
from trainer.model.weight_export import save_plain_model

log = logging.getLogger("distaff")

TRAINING_STATE = [OPTIMIZER, RANDOM, STATE]
WEIGHT_FILES = ["*.safetensors*", ADAPTER_CONFIG, BASE_QUANTIZATION, "README.md"]


def export(
    run_dir: Path,
    out: Path,
    step: StepChoice,
    merge: bool,
    dtype: str,
    base: str | None = None,
    stack: bool = False,
) -> None:
    """Export the checkpoint of `step`, or the latest one, without its optimizer and RNG state.

    A LoRA checkpoint is exported as an adapter unless `merge` is set. `dtype` applies only to a full model.
    `base` names the base model, in place of the one that the run trained on. With `stack`, an adapter on
    another adapter is not merged, and only Distaff can load it.
    """
    checkpoint = select_checkpoint(run_dir, step)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DistaffError(f"{out} already exists. Choose a new or empty folder")
    state = read_state(checkpoint)
    lora, chosen = bool(state.get("lora")), bool(base)
    # Before checkpoints had the key `multimodal`, they held only the text model, under its own names.
    outdated = "multimodal" not in state
    if lora:
        base = absolute_name(base or _find_base(run_dir, checkpoint, merge or stack))
        if not (merge or stack) and (folder := _if_available(base)) and is_adapter(folder):
            print(f"The base {base} is an adapter too. Other programs cannot stack them, so they are merged.")
            merge, base = True, base if chosen else absolute_name(_find_base(run_dir, checkpoint, True))
    elif outdated:
        base = _multimodal_base(run_dir, checkpoint, base)
    if chosen and not (lora or (outdated and base)):
        raise DistaffError(f"{checkpoint} holds a full model, which has no base. Leave out --base")
    as_adapter = lora and not merge
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
        folder, source = Path(scratch, "model"), checkpoint
        if lora:
            source = folder if as_adapter else Path(scratch, "adapter")
            _copy(checkpoint, source, TRAINING_STATE)
            adapter = read_json(source / ADAPTER_CONFIG) | {BASE_KEY: base}
            (source / ADAPTER_CONFIG).write_text(json.dumps(adapter, indent=2))
        if as_adapter:
            if outdated:
                _rename_for_multimodal_base(folder, str(base))
        elif dtype == "float32" and not base:
            _copy(checkpoint, folder, TRAINING_STATE)
        else:
            _copy(checkpoint, folder, TRAINING_STATE + WEIGHT_FILES)
            save_plain_model(
                str(source), folder, getattr(torch, dtype), base=base_folder(base) if base else None
            )
        if out.exists():  # Fill the empty folder instead of replacing it: it may be the working directory.
            for path in list(folder.iterdir()):
                commit(path, out / path.name)
        else:
            commit(folder, out)
    description = f"a model in {dtype}"
    if as_adapter:
        precision = " in 4 bits" if trained_in_4bit(checkpoint) else ""
        description = f"a LoRA adapter for {base}{precision}. Pass --merge to write a full model"
    print(f"Wrote step {state['step']} to the folder {out}, as {description}")


def _copy(checkpoint: Path, folder: Path, leave_out: list[str]) -> None:
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(*leave_out))


def _if_available(name: str) -> Path | None:
    """Return the folder with a base model's config. An adapter can be exported without its base."""
    try:
        return model_folder(name, weights=False)
    except DistaffError:
        return None


def _multimodal_base(run_dir: Path, checkpoint: Path, base: str | None) -> str | None:
    """Return the multimodal model that has what an older full checkpoint lacks, if it came from one."""
    if not base and (is_multimodal(checkpoint) or "_text" in text_config(checkpoint).get("model_type", "")):
        try:
            base = _find_base(run_dir, checkpoint, needed=True)
        except DistaffError as error:
            log.warning("if the base is multimodal, the export lacks its other parts, because %s", error)
    return base if base and is_multimodal(base_folder(base)) else None


def _rename_for_multimodal_base(adapter: Path, base: str) -> None:
    """Give an older adapter the names of its base's layers, without which peft and vLLM ignore it."""
    if not (folder := _if_available(base)) or not is_multimodal(folder):
        return
    model = open_model(base, torch.float32, PIECE_BYTES)
    config, tensors = read_adapter(adapter, model)
    tensors = {name_in_file(model, name.removeprefix(PREFIX)): tensor for name, tensor in tensors.items()}
    save_file(tensors, adapter / ADAPTER_FILE, {"format": "pt"})
    write_adapter_config(model, config, tensors, adapter)


def _find_base(run_dir: Path, checkpoint: Path, needed: bool) -> str:
    """Return the model that a checkpoint was trained from, which may have moved since.

    If the model's weights are `needed`, raise an error unless they are the ones of the checkpoint's step.
    """
    history, state = History.read(run_dir), read_state(checkpoint)
    inputs = history.parts.get(RUN, Inputs())
    expected = [*history.earlier_values(WEIGHTS, state["step"]), inputs.fingerprints.get(WEIGHTS)][0]
    absolute = read_json(checkpoint / ADAPTER_CONFIG).get(BASE_KEY)
    saved = [name for name in (state["model"], absolute, inputs.settings.get("model")) if name]
    # A replay does not record where it was, so the last guess looks in the folders around the run.
    names = [relocated(name, run_dir, former) for former in (history.run_dir, None) for name in saved]
    local = [name for name in names if Path(name).expanduser().is_dir()]
    for name in local or (saved[:1] if needed else []):
        if expected in (None, model_fingerprints(model_folder(name)).get(WEIGHTS)):
            return str(name)
    if needed or local:
        raise DistaffError(
            f"the weights of '{(local or saved)[0]}' are not those that {checkpoint} was trained on. "
            "Name the base model with --base"
        )
    return str(absolute or state["model"])
