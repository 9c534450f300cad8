"""What a checkpoint's `config.json` says about it, read without torch or transformers."""

from pathlib import Path
from typing import Any

from envlib.runtime.pretrained import CONFIG, read_json


def is_multimodal(folder: Path) -> bool:
    """Whether a checkpoint holds its text model as one of several parts."""
    config = read_json(folder / CONFIG)
    return any(config.get(f"{part}_config") for part in ("text", "vision", "audio"))


def text_config(folder: Path) -> dict[str, Any]:
    """Return the settings of a checkpoint's text model, over those of the whole checkpoint."""
    config = read_json(folder / CONFIG)
    return config | (config.get("text_config") or {})


def quantization_config(folder: Path) -> dict[str, Any]:
    """Return how a checkpoint is quantized, or an empty dict. The result always has a `quant_method`."""
    key = "quantization_config"
    if settings := read_json(folder / CONFIG).get(key) or text_config(folder).get(key):
        early_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        return {"quant_method": "bitsandbytes" if early_bitsandbytes else "an unnamed method"} | settings
    if settings := read_json(folder / "hf_quant_config.json").get("quantization"):
        return {"quant_method": "modelopt"} | settings
    return {}
