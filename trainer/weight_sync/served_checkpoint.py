"""What vLLM needs for each kind of checkpoint: the folder to load, and the flags of its architecture."""

import logging
import shutil
from pathlib import Path

import filelock
from safetensors import safe_open

from envlib.config import RunConfig
from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.model_fingerprints import folder_fingerprints, json_digest
from envlib.runtime.pretrained import is_adapter, load_tokenizer, model_folder
from envlib.storage.files import commit
from modellib.checkpoints.model_config import quantization_config, text_config

log = logging.getLogger("distaff")

COPIES = "served-model"
"""The folder in the run directory that holds the plain copy of a model."""
_SERVED_QUANTIZED = {"fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt", "awq", "gptq"}
_RECURRENT_KEYS = {"linear_conv_kernel_dim", "conv_L_cache", "mamba_d_state", "ssm_state_size"}


def is_hybrid(folder: Path) -> bool:
    """Whether some layers keep a recurrent or convolutional state instead of keys and values."""
    config = text_config(folder)
    kinds = set(config.get("layer_types") or [])
    return bool(kinds & {"linear_attention", "mamba", "conv"} or config.keys() & _RECURRENT_KEYS)


def needs_bf16_on_cpu(folder: Path) -> bool:
    """vLLM's CPU kernels for the gated delta rule and for attention sinks take only bf16."""
    config = text_config(folder)
    return "linear_conv_kernel_dim" in config or config.get("model_type") == "gpt_oss"


def skips_weights_on_reload(model_type: str) -> bool:
    """Whether vLLM's own reload keeps some old weights of this architecture. Its plugin loads those."""
    return model_type == "gpt_oss"


def dense_layer_names(folder: Path) -> list[str]:
    """Return the last part of the name of each matrix in a checkpoint, except experts and embeddings."""
    names = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118 (the file is not a dict)
                is_matrix = name.endswith(".weight") and len(file.get_slice(name).get_shape()) == 2
                if is_matrix and ".layers." in name and ".experts." not in name:
                    names.add(name.split(".")[-2])
    return sorted(names)


def served_folder(config: RunConfig, run_dir: Path, on_cpu: bool, dtype: str) -> Path:
    """Return the folder from which vLLM gets the weights that the trainer starts with.

    That is the model's own folder if possible. Otherwise it is a plain copy in `dtype`, with any adapter
    merged and no quantization. The copy is written once, and is reused by other servers and on a resume.
    """
    name, trainer = config.required_model(), config.trainer
    folder = model_folder(name)
    method = quantization_config(folder).get("quant_method")
    # A quantized vLLM cannot take full weights, and most of its quantized kernels need a GPU.
    loads_as_stored = not method or (trainer.lora_rank and not on_cpu and method in _SERVED_QUANTIZED)
    if loads_as_stored and not is_adapter(folder) and not trainer.load_in_4bit:
        return folder
    digest = json_digest([folder_fingerprints(folder), trainer.load_in_4bit])
    copy = run_dir / COPIES / f"{digest}-{dtype}"
    copy.parent.mkdir(parents=True, exist_ok=True)
    with heartbeat.idle(), filelock.FileLock(copy.with_name(".lock")):
        if not copy.exists():
            log.info("writing %s as a plain model for vLLM, to %s", name, copy)
            for other in list(copy.parent.iterdir()):
                if other.is_dir() and not other.name.startswith(digest):
                    shutil.rmtree(other)
            _write_copy(name, trainer.load_in_4bit, dtype, copy)
    return copy


def _write_copy(name: str, load_in_4bit: bool, dtype: str, copy: Path) -> None:
    import torch

    from modellib.heap import release_free_memory
    from trainer.model.weight_export import save_plain_model

    partial = copy.with_name(".partial")
    try:
        load_tokenizer(name).save_pretrained(partial)
        save_plain_model(name, partial, getattr(torch, dtype), load_in_4bit)
        commit(partial, copy)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise DistaffError(f"{copy} could not be written: {first_line(error)}. Free some space") from None
    release_free_memory()
