"""`distaff export`: writes a checkpoint as a folder that `from_pretrained` and vLLM can load."""

import json
import shutil
import tempfile
from pathlib import Path

import torch

from envlib.runtime.errors import DistaffError
from envlib.runtime.model_fingerprints import WEIGHTS, model_fingerprints
from envlib.runtime.pretrained import model_folder
from envlib.storage.changes import Inputs
from envlib.storage.files import commit
from envlib.storage.history import RUN, History
from envlib.storage.moves import relocated
from modellib.loading import absolute_name, load_model
from trainer.checkpoint.integrity import STATE, read_state
from trainer.checkpoint.save_load import OPTIMIZER, RANDOM
from trainer.checkpoint.selection import StepChoice, select_checkpoint

ADAPTER_CONFIG = "adapter_config.json"


def export(
    run_dir: Path, out: Path, step: StepChoice, merge: bool, dtype: str, base: str | None = None
) -> None:
    """Export the checkpoint of `step`, or the latest one, without its optimizer and RNG state.

    A LoRA checkpoint is exported as an adapter unless `merge` is set. `dtype` applies only to a full model.
    `base` names an adapter's base model, in place of the one that the run trained on.
    """
    checkpoint = select_checkpoint(run_dir, step)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DistaffError(f"{out} already exists. Choose a new or empty folder")
    state = read_state(checkpoint)
    lora = bool(state.get("lora"))
    as_adapter = lora and not merge
    if base and not lora:
        raise DistaffError(f"{checkpoint} holds a full model, which has no base. Leave out --base")
    if lora:
        base = absolute_name(base or _find_base(run_dir, checkpoint, merge))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
        folder, training_state = Path(scratch, "model"), [OPTIMIZER, RANDOM, STATE]
        if as_adapter or (dtype == "float32" and not lora):
            shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(*training_state))
        else:
            weights = ["*.safetensors*", ADAPTER_CONFIG, "README.md"]
            shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(*training_state, *weights))
            model = load_model(base or str(checkpoint), torch.device("cpu"), torch.float32)
            if lora:
                from peft import PeftModel

                model = PeftModel.from_pretrained(model, str(checkpoint)).merge_and_unload()
            model.to(getattr(torch, dtype)).save_pretrained(folder)
        if as_adapter:
            adapter = json.loads((folder / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": base}
            (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter, indent=2))
        if out.exists():  # Fill the empty folder instead of replacing it: it may be the working directory.
            for path in list(folder.iterdir()):
                commit(path, out / path.name)
        else:
            commit(folder, out)
    description = f"a model in {dtype}"
    if as_adapter:
        description = f"a LoRA adapter for {base}. Pass --merge to write a full model"
    print(f"Wrote step {state['step']} to the folder {out}, as {description}")


def _find_base(run_dir: Path, checkpoint: Path, needed: bool) -> str:
    """Return the model that an adapter was trained on, which may have moved since.

    If the model's weights are `needed`, raise an error unless they are the ones of the checkpoint's step.
    """
    history, state = History.read(run_dir), read_state(checkpoint)
    inputs = history.parts.get(RUN, Inputs())
    expected = [*history.earlier_values(WEIGHTS, state["step"]), inputs.fingerprints.get(WEIGHTS)][0]
    absolute = json.loads((checkpoint / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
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
