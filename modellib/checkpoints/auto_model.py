"""Calls transformers' loader with the right class for a checkpoint, and explains its failures."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import explain_load_error, model_folder, trusts_remote_code
from modellib.checkpoints.dequantize import unsupported_format


def empty_model(folder: Path) -> Any:
    """Build a checkpoint's architecture, without quantization, on the meta device. No weights are read."""
    config = _read_config(folder)
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    with torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=trusts_remote_code())


def from_pretrained(
    name: str, dtype: torch.dtype, tensors: dict[str, Tensor] | None = None, **options: Any
) -> Any:
    """Call transformers' loader, and raise `DistaffError` if the model is damaged or lacks weights.

    `tensors` stands in for the files of a quantized checkpoint, and the model is then not quantized.
    """
    folder = model_folder(name)
    scheme = unsupported_format(folder)
    options |= {"dtype": dtype, "output_loading_info": True}
    transformers.logging.disable_progress_bar()
    try:
        if tensors is None:
            model, report = _auto_class(_read_config(folder)).from_pretrained(
                folder, use_safetensors=True, trust_remote_code=trusts_remote_code(), **options
            )
        else:
            empty = empty_model(folder)
            model, report = type(empty).from_pretrained(
                None, config=empty.config, state_dict=tensors, **options
            )
            if (folder / "generation_config.json").exists():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:  # a damaged file or an unknown architecture can raise nearly anything
        subject = f"the model '{name}'" + (
            f", which is quantized with {scheme} and cannot be trained," if scheme else ""
        )
        raise DistaffError(f"{subject} did not load: {explain_load_error(error)}") from None
    if scheme and not getattr(model, "hf_quantizer", None):  # transformers has ignored the scales
        raise DistaffError(f"the model '{name}' is quantized with {scheme}. Use an unquantized version of it")
    check_no_missing_weights(name, sorted(report["missing_keys"]))
    return model


def check_no_missing_weights(name: str, missing: list[str]) -> None:
    if missing:
        raise DistaffError(f"the model '{name}' lacks {len(missing)} of its weights, such as {missing[0]}")


def _read_config(folder: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_remote_code())


def _auto_class(config: Any) -> Any:
    """Most multimodal architectures have no class for causal language modeling, but run on text alone."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
