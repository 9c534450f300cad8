"""Reads a quantized checkpoint as if it held plain floating-point weights.

Each weight is computed in fp32 from its stored parts when it is read. This needs no GPU and no package of the
format's own, and every process gets the same numbers.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from envlib.runtime.errors import DistaffError
from modellib.checkpoints.model_config import quantization_config
from modellib.tensor_files import Region, StoredTensor, as_matrix, model_files, stored_tensors

SCALES = ("_scale_inv", "_scale")
"""What a weight's name gains in the name of its scale. Despite its name, the first is a factor too."""
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""The magnitudes of the 4-bit floats in MXFP4. The highest bit is the sign."""
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in an int32 AWQ puts each of eight consecutive values."""
_ACTIVATION_SCALES = (".input_scale", ".input_zero_point", "activation_scale", ".k_scale", ".v_scale")

Stored = dict[str, StoredTensor]
Settings = dict[str, Any]


class FourBitWeight(NamedTuple):
    """A matrix in bitsandbytes' 4-bit format: two codes in each byte, and a scale for each block."""

    codes: Tensor
    scales: Tensor
    block_size: int
    kind: str


@dataclass(frozen=True)
class Dequantized:
    """A weight that is computed from several stored tensors. It is read like a `StoredTensor`."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    read_4bit: Callable[[], FourBitWeight] | None = None
    dtype: torch.dtype = torch.float32

    def copy_to(self, target: Tensor, region: Region, piece_bytes: int) -> None:
        target.copy_(region.select(as_matrix(self.read().contiguous())))


PlainTensors = dict[str, StoredTensor | Dequantized]


def unsupported_format(folder: Path) -> str | None:
    """Name a checkpoint's quantization if `plain_tensors` cannot undo it."""
    settings = quantization_config(folder)
    match method := settings.get("quant_method"):
        case None | "fp8" | "fbgemm_fp8" | "mxfp4" | "bitsandbytes":
            return None
        case "awq":
            variant = str(settings.get("format") or settings.get("version") or "gemm").lower()
            supported = variant == "gemm" and settings.get("bits", 4) == 4
        case "gptq":
            variant = f"{_gptq_format(settings)}, {settings.get('bits')} bits"
            supported = _gptq_format(settings) in ("gptq", "gptq_v2") and settings.get("bits") in (2, 4, 8)
        case "compressed-tensors":
            variant = "with rotations" if settings.get("transform_config") else str(settings.get("format"))
            supported = variant.removesuffix("-quantized") in ("float", "int", "naive", "pack")
        case "modelopt":
            variant = str(settings.get("quant_algo"))
            supported = variant == "FP8"
        case _:
            return str(method)
    return None if supported else f"{method} ({variant})"


def plain_tensors(folder: Path) -> PlainTensors:
    """Return a checkpoint's tensors under the names that they had before quantization. None is read yet.

    The tensors themselves show their format, so scales are applied even if `config.json` omits them.
    """
    stored, settings = stored_tensors(model_files(folder)), quantization_config(folder)
    plain: PlainTensors = {}
    for name in list(stored):
        for decode in (_mxfp4, _bitsandbytes_4bit, _awq_or_gptq, _packed_integers, _scaled):
            try:
                if name in stored and (decoded := decode(name, stored, settings)):
                    plain[decoded[0]] = decoded[1]
            except (KeyError, ValueError) as error:
                problem = f"{error.args[0]} is missing" if isinstance(error, KeyError) else str(error)
                raise DistaffError(f"{name} in {folder} is quantized, but {problem}") from None
    if plain:
        stored = {name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    _check_nothing_is_left(folder, stored, quantized=bool(settings or plain))
    return stored | plain


def _check_nothing_is_left(folder: Path, stored: Stored, quantized: bool) -> None:
    """Refuse codes without a scale, and a scale without codes. transformers would load either in silence."""
    # Without any sign of a scale, FP8 is just a narrow dtype.
    expects_scales = quantized or any("scale" in name for name in stored)
    for name, tensor in stored.items():
        is_fp8 = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
        is_integer = tensor.dtype in (torch.int8, torch.uint8) and name.endswith(".weight")
        if is_integer or (is_fp8 and expects_scales):
            kind = "FP8" if is_fp8 else str(tensor.dtype)
            raise DistaffError(f"{name} in {folder} is quantized to {kind}, but its scale is missing")
    for name in stored:
        if quantized and name.endswith(tuple(f".weight{suffix}" for suffix in SCALES)):
            raise DistaffError(f"{folder} has the scale {name}, but no quantized weight that it belongs to")


# A decoder returns `None` unless `name` is in its format. It removes the tensors that it uses from `stored`.
Decoded = tuple[str, Dequantized] | None


def _scaled(name: str, stored: Stored, settings: Settings) -> Decoded:
    """FP8 or int8, with a scale for each matrix, row or block."""
    if stored[name].dtype not in (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8):
        return None
    module = name.removesuffix(".weight")
    candidates = [*(name + suffix for suffix in SCALES), f"{module}.scale", f"{module}.qscale_weight"]
    if not (scale_name := next(filter(stored.__contains__, [*candidates, f"{module}.SCB"]), None)):
        return None
    weight, scale = stored.pop(name), stored.pop(scale_name)
    zero, groups = stored.pop(f"{name}_zero_point", None), stored.pop(f"{name}_g_idx", None)
    stored.pop(f"{name}_format", None)
    spread = _spreader(scale.shape, weight.shape, settings, groups)
    divisor = 127 if scale_name.endswith(".SCB") else 1  # bitsandbytes stores each row's largest magnitude

    def read() -> Tensor:
        values = weight.read().float() - (spread(zero.read().float()) if zero else 0)
        return values.mul_(spread(_as_factors(scale.read()) / divisor))

    return name, Dequantized(weight.shape, read)


def _mxfp4(name: str, stored: Stored, settings: Settings) -> Decoded:
    """The experts of gpt-oss: blocks of 32 4-bit floats, each with a power of two. They are transposed."""
    if not name.endswith("_blocks") or stored[name].dtype != torch.uint8:
        return None
    weight = name.removesuffix("_blocks")
    blocks, scales = stored.pop(name), stored.pop(f"{weight}_scales")
    experts, rows, block_count, block_bytes = blocks.shape

    def read() -> Tensor:
        table = torch.tensor([*E2M1, *(-value for value in E2M1)])
        parts = zip(blocks.read(), _as_factors(scales.read()), strict=True)
        return torch.stack(
            [(table[_unpack(codes, 4)] * scale[..., None]).flatten(1).T for codes, scale in parts]
        )

    return weight, Dequantized((experts, 2 * block_count * block_bytes, rows), read)


def _bitsandbytes_4bit(name: str, stored: Stored, settings: Settings) -> Decoded:
    weight, marker, _ = name.partition(".quant_state.bitsandbytes__")
    if not marker:
        return None
    state = json.loads(bytes(stored.pop(name).read().tolist()))
    codes, scales, table = (stored.pop(weight + suffix) for suffix in ("", ".absmax", ".quant_map"))
    nested = [
        stored.pop(f"{weight}.nested_{key}") for key in ("absmax", "quant_map") if "nested_offset" in state
    ]
    shape, block_size = tuple(state["shape"]), state["blocksize"]

    def read_4bit() -> FourBitWeight:
        factors = scales.read()
        if nested:  # the scales are themselves quantized, to 8 bits
            outer = nested[0].read().float().repeat_interleave(state["nested_blocksize"])[: len(factors)]
            factors = nested[1].read().float()[factors.int()] * outer + state["nested_offset"]
        return FourBitWeight(codes.read().view(torch.uint8), factors.float(), block_size, state["quant_type"])

    def read() -> Tensor:
        packed, count = read_4bit(), math.prod(shape)
        values = table.read().float()[_unpack(packed.codes.view(-1, 1), 4).flip(1).flatten()[:count]]
        return values.mul_(packed.scales.repeat_interleave(block_size)[:count]).view(shape)

    return weight, Dequantized(shape, read, read_4bit)


def _awq_or_gptq(name: str, stored: Stored, settings: Settings) -> Decoded:
    """Integers in int32s, as [inputs, outputs]. Each group of inputs has a scale and a zero point."""
    module, _, suffix = name.rpartition(".")
    if suffix != "qweight":
        return None
    if (method := settings.get("quant_method")) not in ("awq", "gptq"):
        raise ValueError("config.json does not say how")
    codes, zeros, scales = (stored.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    order, bits = stored.pop(f"{module}.g_idx", None), settings.get("bits", 4)
    inputs = codes.shape[0] * (32 // bits if method == "gptq" else 1)
    group_size = settings["group_size"] if settings.get("group_size", -1) > 0 else inputs

    def read() -> Tensor:
        if method == "awq":
            unpacked = (_unpack(part.read(), 4).unflatten(1, (-1, 8)) for part in (codes, zeros))
            values, zero = (part[..., AWQ_ORDER].flatten(1) for part in unpacked)
        else:
            values, zero = _unpack(codes.read().T, bits).T, _unpack(zeros.read(), bits)
            if _gptq_format(settings) == "gptq":  # the first format stores each zero point less one
                zero = (zero + 1) % 2**bits
        group = order.read() if order else torch.arange(inputs) // group_size
        return ((values - zero[group]) * scales.read().float()[group]).T.contiguous()

    return f"{module}.weight", Dequantized((scales.shape[1], inputs), read)


def _packed_integers(name: str, stored: Stored, settings: Settings) -> Decoded:
    """The `pack-quantized` format of compressed-tensors: signed integers in int32s, with an offset."""
    if not name.endswith(".weight_packed"):
        return None
    weight = name.removesuffix("_packed")
    codes, scale = stored.pop(name), stored.pop(f"{weight}_scale")
    rows, columns = shape = tuple(stored.pop(f"{weight}_shape").read().tolist())
    zero, groups = stored.pop(f"{weight}_zero_point", None), stored.pop(f"{weight}_g_idx", None)
    widths = {scheme["num_bits"] for scheme in _weight_schemes(settings)} & {2, 4, 8}
    bits = next((width for width in widths if -(-columns * width // 32) == codes.shape[1]), None)
    if not bits or codes.dtype != torch.int32:
        raise ValueError("it does not hold integers of 2, 4 or 8 bits, as config.json describes them")
    spread = _spreader(scale.shape, shape, settings, groups)

    def read() -> Tensor:
        offset = spread(_unpack(zero.read().T, bits).T[:rows]) if zero else 2 ** (bits - 1)
        return (_unpack(codes.read(), bits)[:, :columns] - offset) * spread(scale.read().float())

    return weight, Dequantized(shape, read)


def _spreader(
    scale_shape: tuple[int, ...], shape: tuple[int, ...], settings: Settings, groups: StoredTensor | None
) -> Callable[[Tensor], Tensor]:
    """Return a function that repeats scales to broadcast over a weight. `groups` has each column's group."""
    counts = (*scale_shape, *[1] * (len(shape) - len(scale_shape)))
    stated = [
        settings.get("weight_block_size"),
        *(s.get("block_structure") for s in _weight_schemes(settings)),
    ]
    blocks = [*[1] * len(shape), *next(filter(None, stated), [])][-len(shape) :]
    if len(counts) != len(shape):
        raise ValueError(f"its scale of shape {list(scale_shape)} does not fit its shape {list(shape)}")
    sizes = []
    for count, length, block in zip(counts, shape, blocks, strict=True):
        if -(-length // block) != count and length % count:
            raise ValueError(f"its scale of shape {list(scale_shape)} does not fit its shape {list(shape)}")
        sizes.append(block if -(-length // block) == count else length // count)
    return partial(_spread, counts, shape, sizes, groups)


def _spread(
    counts: tuple[int, ...],
    shape: tuple[int, ...],
    sizes: list[int],
    groups: StoredTensor | None,
    scale: Tensor,
) -> Tensor:
    scale = scale.reshape(counts)
    for dim, (length, size) in enumerate(zip(shape, sizes, strict=True)):
        if counts[dim] > 1:
            index = groups.read() if groups and dim == len(shape) - 1 else torch.arange(length) // size
            scale = scale.index_select(dim, index)
    return scale


def _weight_schemes(settings: Settings) -> list[Settings]:
    return [
        group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")
    ]


def _gptq_format(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _as_factors(scale: Tensor) -> Tensor:
    """A scale that is stored as a byte is an exponent of two, with a bias of 127."""
    return (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """Split each integer into unsigned fields, lowest first, along the last dimension."""
    shifts = torch.arange(0, 8 * packed.dtype.itemsize, bits, dtype=torch.int32)
    return ((packed[..., None].int() >> shifts) & (2**bits - 1)).flatten(-2)
