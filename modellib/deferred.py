"""Deferred loading: parameters stay on the meta device until the model is sharded.

No process ever holds the full model.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.pretrained import base_folder, is_adapter, model_folder, model_folders
from modellib.checkpoints.adapters import merge_adapter, trained_in_4bit
from modellib.checkpoints.auto_model import check_no_missing_weights, from_pretrained
from modellib.checkpoints.dequantize import (
    Dequantized,
    FourBitWeight,
    PlainTensors,
    plain_tensors,
    unsupported_format,
)
from modellib.checkpoints.four_bit import dequantize_layers, quantize, quantize_layers
from modellib.checkpoints.model_config import quantization_config
from modellib.checkpoints.multimodal import set_base, text_linear_layers
from modellib.conversion import conversions
from modellib.heap import release_free_memory
from modellib.onednn import use_onednn
from modellib.tensor_files import Region, as_matrix, as_meta, overlap, pieces, within

log = logging.getLogger("distaff")

_UNREADABLE = (OSError, SafetensorError, ValueError, KeyError)
PIECE_BYTES = 2**24
PROBE_VOCABULARY = 256
"""How many rows of the embedding and of the LM head `borrowed_weights` reads."""


class StoredWeights:
    """Reads regions of the weights in a model's folder, by the names that they have in the loaded model."""

    def __init__(self, model: Any, tensors: PlainTensors, piece_bytes: int) -> None:
        self._tensors, self._piece_bytes = tensors, piece_bytes
        state = model.state_dict(keep_vars=True)
        matched = conversions(model, as_meta(tensors), state)
        self._sources = {name: conversion for conversion in matched for name in conversion.targets}
        self._names = {name: name for name in self._sources}
        stored_as = {id(state[name]): name for name in self._sources}
        # A checkpoint may hold tied weights under either of their names.
        self._names |= {name: stored_as[id(value)] for name, value in state.items() if id(value) in stored_as}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def copy_to(self, target: Tensor, name: str, region: Region) -> None:
        """Fill `target` with a region of the model's tensor `name`."""
        name, target = self._names[name], as_matrix(target)
        source = self._sources[name]
        if source.convert:
            matrix = as_matrix(source.convert(lambda key: self._tensors[key].read())[name].contiguous())
            target.copy_(region.select(matrix))
            return
        for key, stored in source.stored_rows():
            if rows := overlap(stored, region.rows):
                part = Region(range(rows.start - stored.start, rows.stop - stored.start), region.columns)
                self._tensors[key].copy_to(target[within(rows, region.rows)], part, self._piece_bytes)

    def stored_in_4bit(self, name: str) -> Callable[[], FourBitWeight] | None:
        """Return a function that reads the model's tensor `name` in 4 bits, if it is stored that way."""
        source = self._sources[self._names[name]]
        tensor, *others = (self._tensors[key] for key in source.stored)
        if others or source.convert or not isinstance(tensor, Dequantized):
            return None
        return tensor.read_4bit

    def are_equal(self, first: str, second: str, shape: Sequence[int]) -> bool:
        """Compare two stored tensors of the given shape, a few rows at a time."""
        full = Region.all_of(shape)
        for rows in pieces(full.rows, 4 * len(full.columns), self._piece_bytes):
            pair = torch.empty(2, len(rows), len(full.columns))
            for target, name in zip(pair, (first, second), strict=True):
                self.copy_to(target, name, Region(rows, full.columns))
            if not torch.equal(pair[0], pair[1]):
                return False
        return True


def is_plain(name: str) -> bool:
    """Whether transformers is left to load a model, because it is no adapter and there is nothing to undo."""
    if is_adapter(folder := model_folder(name)):
        return False
    if quantization_config(folder):
        return bool(unsupported_format(folder))
    try:
        return not _is_quantized(name, plain_tensors(folder))
    except _UNREADABLE:  # transformers explains damaged files, and reads some layouts that Distaff does not
        return True


def require_trainable(name: str) -> None:
    """Raise an error if a model is quantized in a format that cannot be dequantized."""
    if scheme := unsupported_format(base_folder(name)):
        raise DistaffError(
            f"'{name}' is quantized with {scheme}, which Distaff cannot dequantize, and so can neither train "
            "nor adapt. Use an unquantized version, with trainer.load_in_4bit if memory is short"
        )


def open_model(name: str, dtype: torch.dtype, piece_bytes: int, load_in_4bit: bool = False) -> Any:
    """Load a model as `load_model` does on a CPU, but only its buffers. `materialize` loads the parameters.

    Files are read `piece_bytes` at a time, and quantized weights one at a time. An adapter is merged into the
    whole of its base, so that model is loaded in full.
    """
    require_trainable(name)
    *adapters, folder = model_folders(name)
    rounds = load_in_4bit or bool(adapters and trained_in_4bit(adapters[0]))
    if not adapters:
        model = _open_checkpoint(name, dtype, piece_bytes)
        if rounds:
            _quantize(model)
        elif method := quantization_config(folder).get("quant_method"):
            log.info("%s is quantized with %s, and is dequantized to %s", name, method, dtype)
    else:
        model = open_model(str([*adapters, folder][1]), dtype, piece_bytes, rounds)
        load_parameters(model, torch.device("cpu"))
        merge_adapter(model, adapters[0])
        if not load_in_4bit:
            dequantize_layers(model)
    set_base(model, folder)
    return model.eval()


def _tensors_of(name: str) -> PlainTensors:
    try:
        return plain_tensors(model_folder(name))
    except _UNREADABLE as error:
        raise DistaffError(f"the model '{name}' did not load: {first_line(error)}") from None


def _is_quantized(name: str, tensors: PlainTensors) -> bool:
    stated = quantization_config(model_folder(name))
    return bool(stated) or any(isinstance(tensor, Dequantized) for tensor in tensors.values())


def _open_checkpoint(name: str, dtype: torch.dtype, piece_bytes: int) -> Any:
    tensors = _tensors_of(name)
    # transformers checks the names and shapes here, as it does for a model that it really loads.
    metas = as_meta(tensors) if _is_quantized(name, tensors) else None
    model = from_pretrained(name, dtype, metas, device_map="meta", use_kernels=False)
    model.stored_weights = stored = StoredWeights(model, tensors, piece_bytes)
    # A model class may tell transformers to ignore some missing weights, so they are checked again.
    check_no_missing_weights(name, [key for key, _ in model.named_parameters() if key not in stored])
    # If both of two tied weights are stored, transformers ties them only if they are equal. It cannot compare
    # them on the meta device, so they are compared here.
    for copy, original in model.all_tied_weights_keys.items():
        parameter = model.get_parameter(original)
        if model.get_parameter(copy) is not parameter and stored.are_equal(copy, original, parameter.shape):
            path, _, attribute = copy.rpartition(".")
            setattr(model.get_submodule(path), attribute, parameter)
    _load_buffers(model, stored)
    return model


def _quantize(model: Any) -> None:
    """Put the text model's linear layers in 4 bits. A 4-bit checkpoint keeps its own layers and codes.

    Weights are rounded from fp32 on the CPU, so that every process gets the same, whatever its device.
    """
    stored, paths = model.stored_weights, text_linear_layers(model)

    def read(name: str) -> FourBitWeight:
        if read_4bit := stored.stored_in_4bit(name):
            return read_4bit()
        weight = torch.empty(model.get_parameter(name).shape)
        stored.copy_to(weight, name, Region.all_of(weight.shape))
        return quantize(weight)

    quantize_layers(model, [path for path in paths if stored.stored_in_4bit(f"{path}.weight")] or paths, read)


@contextmanager
def borrowed_weights(model: Any, layers: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Let a model from `open_model` compute with its real weights inside the block, for start-up probes.

    Each of `layers` is read from the files when it is called, and dropped afterwards. The vocabulary is
    truncated to its first tokens. A model whose weights are already loaded is left unchanged.
    """
    if not hasattr(model, "stored_weights"):
        yield
        return
    paths = {module: path for path, module in model.named_modules()}
    layer_modules = {module for layer in layers for module in layer.modules()}
    with ExitStack() as stack, ExitStack() as current_layer:

        def load(layer: nn.Module, _: Any) -> None:
            current_layer.close()
            for module in layer.modules():
                current_layer.enter_context(loaded_module(model, paths[module], device))

        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(load))
        for module in paths.keys() - layer_modules:
            stack.enter_context(loaded_module(model, paths[module], device, PROBE_VOCABULARY))
        yield
    release_free_memory()


@contextmanager
def loaded_module(model: Any, path: str, device: torch.device, tokens: int | None = None) -> Iterator[None]:
    """Load the tensors of one submodule, without those of its children, for the duration of the block.

    If `tokens` is given, a tensor with a row for each token of the vocabulary keeps only that many rows.
    """
    module, vocabulary = model.get_submodule(path), model.config.get_text_config().vocab_size
    originals: dict[str, Any] = dict(module.named_buffers(recurse=False))
    loaded: dict[str, Any] = {key: buffer.to(device) for key, buffer in originals.items()}
    for key, parameter in module.named_parameters(recurse=False):
        originals[key], shape = parameter, list(parameter.shape)
        if tokens and shape[:1] == [vocabulary]:
            shape[0] = min(tokens, vocabulary)
        value = torch.empty(shape, dtype=parameter.dtype, device=device)
        _fill(value, model, f"{path}.{key}".lstrip("."), Region.all_of(shape))
        loaded[key] = nn.Parameter(value, requires_grad=False)
    if isinstance(module, nn.Embedding):  # the padding token may be outside the truncated vocabulary
        originals["padding_idx"], loaded["padding_idx"] = module.padding_idx, None
    try:
        _set_attributes(module, loaded)
        yield
    finally:
        _set_attributes(module, originals)


@torch.no_grad()
def materialize(
    root: nn.Module, model: Any, device: torch.device, region: Callable[[Tensor], Region]
) -> None:
    """Load this process's `region` of each parameter. `root` is the sharded module that holds `model`."""
    if not hasattr(model, "stored_weights"):
        return
    buffers = dict(model.named_buffers(remove_duplicate=False))
    root.to_empty(device=device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    for name, parameter in model.named_parameters():
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        _fill(local.detach(), model, name, region(parameter))
    del model.stored_weights
    use_onednn(model)


@torch.no_grad()
def load_parameters(model: Any, device: torch.device) -> None:
    """Load all parameters of a model from `open_model` that is not sharded. Tied ones stay tied."""
    if not hasattr(model, "stored_weights"):
        return
    loaded: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter not in loaded:
            loaded[parameter] = nn.Parameter(
                torch.empty_like(parameter, device=device), parameter.requires_grad
            )
            _fill(loaded[parameter].detach(), model, name, Region.all_of(parameter.shape))
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, loaded[parameter])
    del model.stored_weights


def _fill(target: Tensor, model: Any, name: str, region: Region) -> None:
    """Read a region of a parameter. A LoRA adapter is not in the files, and gets zeros.

    With zeros, the adapter has no effect until it is initialized.
    """
    if ".lora_" in name:
        target.zero_()
    else:
        model.stored_weights.copy_to(target, name.replace(".base_layer.", "."), region)


@torch.no_grad()
def _load_buffers(model: Any, stored: StoredWeights) -> None:
    """Load the buffers. transformers computes those that are not stored, such as rotary frequencies."""
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, torch.zeros_like(buffer, device="cpu"))
        module._is_hf_initialized = False
    model.initialize_weights()
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in stored:
            stored.copy_to(buffer, name, Region.all_of(buffer.shape))


def _set_attributes(module: nn.Module, values: dict[str, Any]) -> None:
    for key, value in values.items():
        setattr(module, key, value)
