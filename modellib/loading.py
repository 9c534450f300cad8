"""Loading a stock transformers model onto a device."""

from pathlib import Path
from typing import Any

import torch

from envlib.config.fields import resolve_dtype
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import base_folder
from modellib.checkpoints.auto_model import from_pretrained
from modellib.checkpoints.dequantize import unsupported_format
from modellib.checkpoints.multimodal import set_base
from modellib.deferred import PIECE_BYTES, is_plain, load_parameters, open_model
from modellib.onednn import use_onednn


def pick_device(name: str) -> torch.device:
    """Resolve a device setting. `auto` is the first GPU if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DistaffError(f"there is no device '{name}': torch sees {torch.cuda.device_count()} GPUs")
    # Libraries compare devices, and a tensor's `cuda:0` does not equal a plain `cuda`.
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve a dtype setting. `auto` is bf16 on a GPU that supports it natively, and otherwise fp32."""
    ask_gpu = name == "auto" and device.type == "cuda"
    native = ask_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    return getattr(torch, resolve_dtype(name, native))


def load_model(name: str, device: torch.device, dtype: torch.dtype, load_in_4bit: bool = False) -> Any:
    """Load a causal language model in evaluation mode.

    Dropout would make the log-probabilities of the inference server and of the trainer disagree. A quantized
    checkpoint is dequantized, and an adapter is merged into its base. With `load_in_4bit`, the linear layers
    are then held in 4 bits, and cannot be trained.
    """
    if load_in_4bit or not is_plain(name):
        model = open_model(name, dtype, PIECE_BYTES, load_in_4bit)
        load_parameters(model, device)
    else:
        model = from_pretrained(name, dtype)
        if not unsupported_format(folder := base_folder(name)):
            set_base(model, folder)
    use_onednn(model.to(device))
    return model.eval()


def absolute_name(name: str) -> str:
    """Return the absolute path of a local model, or the unchanged name of a model on the Hub."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def vocab_size(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def end_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Return the model's EOS tokens. There may be several, in the generation config or the tokenizer."""
    listed = model.generation_config.eos_token_id
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)
