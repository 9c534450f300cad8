"""LoRA, through peft. The adapter is injected into the stock model, which keeps its class and attributes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from envlib.config import TrainerConfig
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import ADAPTER_FILE as ADAPTER_FILE
from modellib.checkpoints.adapters import name_in_file, write_adapter_config
from modellib.checkpoints.four_bit import FourBitLinear
from modellib.checkpoints.multimodal import base_of, text_linear_layers
from modellib.loading import absolute_name
from trainer.distributed.dtensor import local_part, region_of


def lora_settings(config: TrainerConfig) -> dict[str, Any] | None:
    """Return the settings that a saved adapter depends on, or `None` without LoRA."""
    settings = config.model_dump(include={"lora_rank", "lora_alpha"})
    return settings | {"lora_targets": sorted(config.lora_targets)} if config.lora_rank else None


def add_adapter(model: Any, config: TrainerConfig, name: str, seed: int) -> None:
    """Freeze the model, and add a trainable fp32 adapter that has no effect yet.

    `name` is the base model's name or path. A model on the meta device needs `init_adapter` once it has been
    sharded.
    """
    from peft import LoraConfig

    layers = {
        path: path.rpartition(".")[2]
        for path in text_linear_layers(model)
        if type(model.get_submodule(path)) in (nn.Linear, FourBitLinear)
    }
    linear_names = set(layers.values())
    if not linear_names or set(config.lora_targets) - linear_names:
        choices = ", ".join(sorted(linear_names)) or "none"
        raise DistaffError(f"trainer.lora_targets must be among the model's linear layers: {choices}")
    torch.manual_seed(seed)
    targets = sorted(config.lora_targets or linear_names)
    if base_of(model):  # a vision tower may have layers of the same names
        targets = [path for path, layer in layers.items() if layer in targets]
    model.add_adapter(
        LoraConfig(
            r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules=targets, task_type="CAUSAL_LM"
        )
    )
    model.peft_config["default"].base_model_name_or_path = absolute_name(name)
    for parameter in model.eval().parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if model.device.type != "meta":
        init_adapter(model, seed)


def init_adapter(model: Any, seed: int) -> None:
    """Initialize the adapter as peft does, with A uniform and B zero, whatever the sharding."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapter_parameters(model).items():
        full = torch.zeros(parameter.shape)
        if ".lora_A." in name:
            nn.init.kaiming_uniform_(full, a=math.sqrt(5), generator=generator)
        local_part(parameter).copy_(region_of(parameter).select(full))


def adapter_parameters(model: Any) -> dict[str, Tensor]:
    """Return the adapter's parameters, which may be sharded, by the names that they have in peft's files."""
    return {
        name_in_file(model, f"{name.removesuffix('.default.weight')}.weight"): parameter
        for name, parameter in model.named_parameters()
        if ".lora_" in name
    }


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Run the base model without its adapter inside the block."""
    model.disable_adapters()
    try:
        yield
    finally:
        model.enable_adapters()


def adapter_tensors(model: Any, weights: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Return the adapter's tensors from `weights`, by the names that they have in peft's files.

    Without `weights`, the tensors are the model's own and share its memory.
    """
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(model, weights, save_embedding_layers=False)
    return {name_in_file(model, name): tensor for name, tensor in tensors.items()}


def save_adapter(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    write_adapter_config(model, model.peft_config["default"], adapter_parameters(model), folder)
    save_file(adapter_tensors(model, weights), folder / ADAPTER_FILE, {"format": "pt"})
