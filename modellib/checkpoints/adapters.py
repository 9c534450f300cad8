"""LoRA adapters in peft's files: reading and writing them for a loaded model, and merging one into it."""

import dataclasses
import json
import logging
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.pretrained import ADAPTER_CONFIG, ADAPTER_FILE, read_json
from modellib.checkpoints.four_bit import FourBitLinear
from modellib.checkpoints.multimodal import base_of
from modellib.tensor_files import stored_tensors

log = logging.getLogger("distaff")

PREFIX = "base_model.model."
"""What peft puts before a tensor's name in the model."""
BASE_QUANTIZATION = "base_quantization.json"
"""Beside an adapter that was trained on a 4-bit base. peft's own config has no key for that."""


def name_in_file(model: Any, name: str) -> str:
    """Return the name that peft and vLLM expect for an adapter's tensor, given its name in the model."""
    base = base_of(model)
    return PREFIX + (base.full_name(name) if base else name)


def write_adapter_config(model: Any, config: Any, names: Collection[str], folder: Path) -> None:
    """Save peft's `config` for an adapter whose tensors have these `names` in its file."""
    if base_of(model):  # a bare `q_proj` would also select layers of the vision tower
        config = dataclasses.replace(config, target_modules=_adapted_layers(names))
    config.save_pretrained(folder)
    if any(isinstance(layer, FourBitLinear) for layer in model.modules()):
        (folder / BASE_QUANTIZATION).write_text(json.dumps({"load_in_4bit": True}))


def trained_in_4bit(folder: Path) -> bool:
    return bool(read_json(folder / BASE_QUANTIZATION).get("load_in_4bit"))


def read_adapter(folder: Path, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return an adapter's config and tensors, with the layers named as in `model`."""
    from peft import LoraConfig

    if (kind := read_json(folder / ADAPTER_CONFIG).get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is not LORA, but {kind}")
    config = LoraConfig.from_pretrained(str(folder))
    tensors = {name: tensor.read() for name, tensor in stored_tensors([folder / ADAPTER_FILE]).items()}
    if not (base := base_of(model)):
        return config, tensors
    frozen = {PREFIX + name.rpartition(".")[0] for name in base.frozen}
    outside = {name for name in tensors if name.partition(".lora_")[0].removesuffix(".weight") in frozen}
    if trained := sorted(name for name in outside if ".lora_A." not in name and tensors[name].any()):
        log.warning("only the text model gets the adapter %s. It also changes %s", folder, trained[0])
    tensors = {
        PREFIX + base.own_name(name.removeprefix(PREFIX)): tensor
        for name, tensor in tensors.items()
        if name not in outside
    }
    if not config.target_parameters:
        config.target_modules = set(_adapted_layers(tensors))
    for key in ("rank_pattern", "alpha_pattern"):
        setattr(config, key, {base.own_name(name): value for name, value in getattr(config, key).items()})
    return config, tensors


def merge_adapter(model: Any, folder: Path) -> None:
    """Add an adapter to the model's weights. Each of its tensors must find its layer, and the reverse."""
    from peft import PeftModel, set_peft_model_state_dict

    try:
        config, tensors = read_adapter(folder, model)
        if config.layer_replication:
            raise ValueError("it replicates layers")
        if not config.ensure_weight_tying:
            _untie_if_adapted(model, tensors)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            adapted = PeftModel(model, config)
            report = set_peft_model_state_dict(adapted, tensors)
            if unmatched := [
                *report.unexpected_keys,
                *(key for key in report.missing_keys if ".lora_" in key),
            ]:
                raise ValueError(f"{unmatched[0]} has no match")
            _add_to_4bit_layers(model)
            adapted.merge_and_unload()
    except Exception as error:  # peft raises many unrelated types
        raise DistaffError(f"the adapter {folder} does not fit its base model: {first_line(error)}") from None
    vars(model).pop("peft_config", None)
    model.requires_grad_(True)


def _adapted_layers(names: Collection[str]) -> list[str]:
    return sorted({name.removeprefix(PREFIX).partition(".lora_")[0] for name in names if ".lora_" in name})


def _untie_if_adapted(model: Any, names: Collection[str]) -> None:
    """An adapter changes the embedding or the LM head alone, but merging into a tied weight changes both."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    paths = tuple(f"{PREFIX}{path}." for path, module in model.named_modules() if module in (embedding, head))
    if head.weight is embedding.weight and any(name.startswith(paths) for name in names):
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _add_to_4bit_layers(model: Any) -> None:
    """peft would merge into the dequantized copy of such a layer's weight, which has no effect."""
    for path, layer in list(model.named_modules()):
        if isinstance(base := getattr(layer, "base_layer", None), FourBitLinear):
            down, up = layer.lora_A["default"], layer.lora_B["default"]
            if layer.lora_variant or up.bias is not None:
                raise ValueError("only plain LoRA can be added to 4-bit layers")
            base.add_low_rank(down.weight.detach(), up.weight.detach() * layer.scaling["default"])
            model.set_submodule(path, base)
