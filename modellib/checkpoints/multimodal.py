"""A text model inside a multimodal checkpoint: its names there, and the parts that are not trained.

transformers loads only the text model of some checkpoints, such as Qwen3.5, and all of others, such as
Gemma 3. Either way, what Distaff saves has the architecture and the names of the original.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from envlib.runtime.pretrained import CONFIG, read_json
from modellib.checkpoints.dequantize import plain_tensors
from modellib.checkpoints.model_config import is_multimodal
from modellib.conversion import conversions
from modellib.tensor_files import (
    INDEX,
    SINGLE_FILE,
    as_meta,
    file_header,
    model_files,
    raw_bytes,
    stored_tensors,
)

FROZEN_FILE = "model-frozen.safetensors"
PROCESSOR_FILES = ("*processor*.json", "chat_template.json", "*processing*.py")
_ROUTERS = {"gate", "router", "shared_expert_gate"}


class MultimodalBase:
    """The multimodal checkpoint that a model's training started from.

    Attributes:
        conversions: How the checkpoint stores the model's tensors.
        frozen: The checkpoint's tensors that the model does not hold, such as those of a vision tower.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        self.folder, tensors = folder, plain_tensors(folder)
        # A 4-bit layer's weight is not in the state dict.
        layers = [f"{path}.weight" for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        self.conversions = conversions(model, as_meta(tensors), [*model.state_dict(), *layers])
        held = {name for conversion in self.conversions for name in conversion.stored}
        self.frozen = {name: tensor for name, tensor in tensors.items() if name not in held}
        self._own_prefix = self._full_prefix = ""
        if _is_text_only(model):
            embedding = f"{_path_of(model, model.get_input_embeddings())}.weight"
            (stored,) = next(match.stored for match in self.conversions if match.targets == [embedding])
            own, full = embedding.split("."), stored.split(".")
            while own and full and own[-1] == full[-1]:
                del own[-1], full[-1]
            self._own_prefix, self._full_prefix = (
                "".join(f"{part}." for part in path) for path in (own, full)
            )

    def full_name(self, name: str) -> str:
        """Return what the whole architecture calls one of the model's modules or tensors."""
        return _with_prefix(name, self._own_prefix, self._full_prefix)

    def own_name(self, name: str) -> str:
        """The inverse of `full_name`. It leaves a name unchanged that is the model's own already."""
        return _with_prefix(name, self._full_prefix, self._own_prefix)

    def complete(self, folder: Path, model: Any, dtype: torch.dtype) -> None:
        """Add the config, the frozen tensors and the processor's files to a folder with the saved `model`."""
        config = read_json(self.folder / CONFIG)
        for section in (
            config,
            *(value for key, value in config.items() if key.endswith("_config") and value),
        ):
            if isinstance(section, dict):
                section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, str(dtype).split(".")[1])
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        for section in filter(None, (config, config.get("text_config"))):
            section.pop("quantization_config", None)
            if not tied:  # merging an adapter may have untied them
                section["tie_word_embeddings"] = False
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
        for path in (path for pattern in PROCESSOR_FILES for path in self.folder.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
        if self.frozen:
            self._add_frozen(folder, dtype)

    def _add_frozen(self, folder: Path, dtype: torch.dtype) -> None:
        metas = {
            name: m.to(dtype) if m.is_floating_point() else m for name, m in as_meta(self.frozen).items()
        }
        metas = dict(sorted(metas.items(), key=lambda item: -item[1].itemsize))  # keeps each tensor aligned
        with (folder / FROZEN_FILE).open("wb") as file:
            file.write(file_header(metas))
            for name, meta in metas.items():
                file.write(raw_bytes(self.frozen[name].read().to(meta.dtype).contiguous()))
        # Loaders ignore the index if a file has the name of an unsplit model.
        files = [
            path.rename(folder / "model-trained.safetensors") if path.name == SINGLE_FILE else path
            for path in model_files(folder)
        ]
        tensors = stored_tensors([*files, folder / FROZEN_FILE])
        size = sum(meta.nbytes for meta in as_meta(tensors).values())
        weight_map = {name: tensor.path.name for name, tensor in tensors.items()}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))


def set_base(model: Any, folder: Path) -> None:
    """If the checkpoint in `folder` is multimodal, record it as the model's base, and freeze any towers."""
    if is_multimodal(folder):
        model.multimodal_base = MultimodalBase(model, folder)
        trained = {*_text_module(model).parameters(), *model.get_output_embeddings().parameters()}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in trained)


def base_of(model: Any) -> MultimodalBase | None:
    return getattr(model, "multimodal_base", None)


def text_linear_layers(model: Any) -> list[str]:
    """Return the paths of the text model's linear layers, without the LM head and the expert routers."""
    text, head = _text_module(model), model.get_output_embeddings()
    return [
        path
        for path, layer in text.named_modules(prefix=_path_of(model, text))
        if isinstance(layer, nn.Linear) and layer is not head and path.rpartition(".")[2] not in _ROUTERS
    ]


def _is_text_only(model: Any) -> bool:
    return model.config.get_text_config() is model.config


def _text_module(model: Any) -> nn.Module:
    return model.base_model if _is_text_only(model) else model.get_decoder()


def _path_of(model: Any, module: nn.Module) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)


def _with_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name
