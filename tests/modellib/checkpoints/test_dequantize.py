"""Each quantized format, written by its own library or by a slow loop, loads as the weights it stands for."""

import itertools

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from envlib import DistaffError
from modellib.deferred import load_parameters, open_model
from modellib.loading import load_model
from tests.checkpoints import FP8, quantized_copy, rewrite, save_bitsandbytes, save_family, scaled, tensors_in
from tests.support import save_tiny

CPU, GROUP = torch.device("cpu"), 32


def packed(values, bits, order=None):
    """Pack the rows of unsigned integers into int32s. `order` says which value each field holds."""
    count = 32 // bits
    words = sum(values[:, k::count].long() << (bits * n) for n, k in enumerate(order or range(count)))
    return torch.where(words >= 2**31, words - 2**32, words).int()


def integers(layout, bits=4, shuffled=False, symmetric=False):
    """An `encode` that makes up codes, scales and zero points, for groups of columns."""

    def encode(weight):
        rows, columns = weight.shape
        group = (torch.randperm(columns) if shuffled else torch.arange(columns)) // GROUP
        codes, scales = torch.randint(2**bits, weight.shape), (torch.rand(rows, columns // GROUP) / 99).half()
        zeros = torch.randint(1, 2**bits, scales.shape).clamp(*[2 ** (bits - 1)] * 2 if symmetric else [0])
        rounded = torch.stack(
            [(codes[:, n] - zeros[:, g]) * scales[:, g].float() for n, g in enumerate(group)], 1
        )
        if layout == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": packed(codes.T, 4, order), "qzeros": packed(zeros.T, 4, order)}
            return parts | {"scales": scales.T}, rounded
        if layout.startswith("gptq"):
            parts = {
                "qweight": packed(codes, bits).T,
                "qzeros": packed(zeros.T - int(layout == "gptq"), bits),
            }
            return parts | {"scales": scales.T, "g_idx": group.int()}, rounded
        parts = {"weight_packed": packed(codes, bits), "weight_scale": scales}
        parts |= {"weight_shape": torch.tensor(weight.shape)} | ({"weight_g_idx": group} if shuffled else {})
        return parts | ({} if symmetric else {"weight_zero_point": packed(zeros.T, bits).T}), rounded

    return encode


def compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "config_groups": groups}


RAGGED = {"quant_method": "fp8", "weight_block_size": [48, 48]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
FORMATS = {
    "fp8, a scale for each matrix": FP8,
    "fp8 that config.json does not mention": (scaled(), None),
    "fp8, blocks that do not divide the matrix": (
        scaled((48, 48), "weight_scale_inv", store=torch.clone),
        RAGGED,
    ),
    "fp8, exponents as bytes": (scaled((48, 48), "scale", store=lambda s: (s.log2() + 127).byte()), RAGGED),
    "fp8, a scale for each row": (scaled((1, 10**6), store=torch.clone), compressed("float", num_bits=8)),
    "int8, a vector of scales": (scaled((1, 10**6), dtype=torch.int8), compressed("int", num_bits=8)),
    "packed": (integers("packed", symmetric=True), compressed("pack", num_bits=4)),
    "packed, zero points and an order": (integers("packed", 8, True), compressed("pack", num_bits=8)),
    "awq": (integers("awq"), GPTQ | {"quant_method": "awq", "version": "GEMM"}),
    "gptq with an order": (integers("gptq", shuffled=True), GPTQ),
    "gptq 2, 8 bits": (integers("gptq_v2", 8), GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
}


def assert_loads_as(folder, plain, atol=0):
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    model = load_model(folder, CPU, torch.float32)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=atol)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert len(list(model.parameters())) == len(list(expected.parameters()))  # tied weights are still tied
    assert not getattr(model.config, "quantization_config", None)
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loads_with_its_scales(tmp_path, name):
    plain = save_tiny(tmp_path / "plain")
    assert_loads_as(quantized_copy(plain, tmp_path / "model", *FORMATS[name]), plain)


def test_quantized_experts_are_stacked_and_nothing_is_read_before_sharding(tmp_path):
    plain = save_tiny(tmp_path / "plain", "qwen3_moe")
    folder = quantized_copy(plain, tmp_path / "model", *FP8)
    transformers.GenerationConfig(eos_token_id=[0, 7]).save_pretrained(folder)
    expected, model = assert_loads_as(folder, plain), open_model(folder, torch.float32, 1000)
    assert all(parameter.is_meta for parameter in model.parameters())
    load_parameters(model, CPU)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert expected.generation_config.eos_token_id == [0, 7]


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_a_bitsandbytes_checkpoint_loads_as_bitsandbytes_dequantizes_it(tmp_path, settings):
    plain = save_tiny(tmp_path / "plain")
    assert_loads_as(save_bitsandbytes(plain, tmp_path / "model", **settings), plain, atol=1e-6)


def test_the_mxfp4_experts_of_gpt_oss_load_as_transformers_dequantizes_them(tmp_path):
    plain, folder = (save_family(tmp_path / name, "gpt_oss") for name in ("plain", "model"))
    stored, rounded = tensors_in(folder), tensors_in(plain)
    for layer, matrix in itertools.product(range(2), ["gate_up_proj", "down_proj"]):
        experts, inputs, outputs = stored.pop(name := f"model.layers.{layer}.mlp.experts.{matrix}").shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        rounded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"})
    assert_loads_as(folder, rewrite(plain, rounded))


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [
        ("fp8, a scale for each matrix", "weight_scale", None, "quantized to FP8, but its scale is missing"),
        ("fp8 that config.json does not mention", "weight_scale", None, "its scale is missing"),
        ("int8, a vector of scales", "weight_scale", None, "torch.int8, but its scale is missing"),
        ("fp8, a scale for each matrix", "weight_scale", torch.ones(7, 1), "does not fit its shape"),
        ("fp8, a scale for each matrix", "weight", torch.ones(96, 64), "no quantized weight that it belongs"),
        ("awq", "scales", None, "up_proj.scales is missing"),
    ],
)
def test_a_weight_never_loads_without_its_scale(tmp_path, name, part, value, message):
    folder = quantized_copy(save_tiny(tmp_path / "plain"), tmp_path / "model", *FORMATS[name])
    tensors = tensors_in(folder) | {f"model.layers.1.mlp.up_proj.{part}": value}
    rewrite(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    with pytest.raises(DistaffError, match=message):
        load_model(folder, CPU, torch.float32)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "novel"}, "novel"),
        ({"quant_method": "aqlm"}, "aqlm"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (compressed("nvfp4-pack"), "nvfp4"),
        (compressed("float") | {"transform_config": {"config_groups": {}}}, "rotations"),
    ],
)
def test_any_other_format_is_refused_by_its_name(tmp_path, settings, named):
    folder = quantized_copy(save_tiny(tmp_path / "plain"), tmp_path / "model", scaled(), settings)
    with pytest.raises(DistaffError, match=f"quantized with .*{named}"):
        load_model(folder, CPU, torch.float32)
    with pytest.raises(DistaffError, match=f"quantized with .*{named}.* can neither train"):
        open_model(folder, torch.float32, 1000)
