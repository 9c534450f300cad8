"""A worker extension for vLLM.

It runs in vLLM's Python environment, so it has a folder of its own and imports nothing from Distaff.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Repack:
    """Reloads weights, and then repairs what vLLM's `reload_weights` leaves wrong.

    It keeps the old experts and attention sinks of gpt-oss. On a CPU, it also leaves the experts of any model
    in a layout that their kernel misreads.
    """

    def reload_and_repack(self: Any, weights_path: str) -> None:
        import torch

        self.reload_weights(weights_path=weights_path)
        model = self.get_model()
        if self.model_config.hf_config.model_type == "gpt_oss":
            # Their loader writes straight into the parameters, which are placeholders during a reload.
            with torch.no_grad():
                model.load_weights(_experts_and_sinks(Path(weights_path)))
        for layer in model.modules():
            if (
                any(kind.__name__ == "RoutedExperts" for kind in type(layer).__mro__)
                and layer.w2_weight.is_cpu
            ):
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _experts_and_sinks(folder: Path) -> Iterator[tuple[str, Any]]:
    from safetensors import safe_open

    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not a dict)
                if ".experts." in name or name.endswith(".sinks"):
                    yield name, file.get_tensor(name)


def _keep_cpu_experts_with_lora() -> None:
    """With LoRA on, vLLM runs the experts on Triton, which a CPU lacks. Distaff never adapts experts."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    initialize = FusedMoEConfig.__post_init__

    def initialize_without_lora(config: Any) -> None:
        config.is_lora_enabled = False
        initialize(config)

    FusedMoEConfig.__post_init__ = initialize_without_lora


# A worker imports its extension before it builds the model.
if (platforms := sys.modules.get("vllm.platforms")) and platforms.current_platform.is_cpu():
    _keep_cpu_experts_with_lora()
