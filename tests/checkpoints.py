"""Tiny checkpoints of each family and of each kind: multimodal, quantized, and adapters."""

import json
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import SHAPE, tiny_tokenizer, with_random_vectors

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_RULE = HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
MAMBA = HYBRID | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
TEXT = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": DELTA_RULE,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "conv_L_cache": 3}
    | {"conv_dim": 128, "block_dim": 128},
    "granitemoehybrid": MAMBA | EXPERTS | {"shared_intermediate_size": 64, "position_embedding_type": "nope"},
    "gpt_oss": WINDOWS | EXPERTS | {"max_position_embeddings": 131072},
    "gemma2": WINDOWS,
    "gemma3_text": WINDOWS,
}
"""Each model type, and what sets it apart."""
SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
SIGLIP |= {"image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 128}
QWEN_VISION |= {"num_position_embeddings": 16}
QWEN_EXPERTS = TEXT["qwen3_moe"] | {"shared_expert_intermediate_size": 32}
MULTIMODAL = {
    "qwen3_5": (DELTA_RULE | {"tie_word_embeddings": True}, QWEN_VISION),
    "qwen3_5_moe": (DELTA_RULE | QWEN_EXPERTS, QWEN_VISION),
    "gemma3": (WINDOWS | {"tie_word_embeddings": True}, SIGLIP),
    "llama4": (
        {"intermediate_size_mlp": 64, "num_local_experts": 2},
        SIGLIP | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "llava": ({"model_type": "llama"}, SIGLIP | {"model_type": "siglip_vision_model"}),
}
"""The settings of each one's text model and vision tower."""
PROCESSOR = "preprocessor_config.json"


def save_family(folder, kind):
    """The heads are as wide as vLLM's kernels need. Biases, norms and sinks are random too."""
    torch.manual_seed(0)
    shape = SHAPE | {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}
    if kind in TEXT:
        config = transformers.AutoConfig.for_model(kind, **shape | TEXT[kind])
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        text, vision = MULTIMODAL[kind]
        tied = text.get("tie_word_embeddings", False)
        config = transformers.AutoConfig.for_model(
            kind, text_config=shape | text, vision_config=dict(vision), tie_word_embeddings=tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    with_random_vectors(model).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if kind in MULTIMODAL:
        (Path(folder) / PROCESSOR).write_text(json.dumps({"image_mean": [0.4375] * 3}))
    return str(folder)


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor.clone() for path in files for name, tensor in load_file(path).items()}


def stock_model(folder):
    """With its whole architecture, and no code of Distaff's."""
    multimodal = "text_config" in json.loads((Path(folder) / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def logits_of(model):
    model.set_attn_implementation("eager")
    return model.eval()(input_ids=torch.arange(5, 30)[None], use_cache=False).logits.float()


def rewrite(folder, tensors, **config):
    save_file({name: t.contiguous() for name, t in tensors.items()}, Path(folder) / "model.safetensors")
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


def quantized_copy(plain, folder, encode, settings):
    """Copy a checkpoint with its projections quantized, and round the original's weights to match.

    `encode(weight)` returns the stored tensors by the end of their names, and the weight that they stand for.
    """
    stored, rounded = tensors_in(shutil.copytree(plain, folder)), tensors_in(plain)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        parts, rounded[name] = encode(stored.pop(name))
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    rewrite(plain, rounded)
    return rewrite(folder, stored, quantization_config=settings)


def scaled(block=(10**6, 10**6), suffix="weight_scale", dtype=torch.float8_e4m3fn, store=torch.squeeze):
    """An `encode` with a scale for each block, by default one for the matrix."""

    def encode(weight):
        starts = [range(0, length, size) for length, size in zip(weight.shape, block, strict=True)]
        codes, rounded = torch.empty_like(weight, dtype=dtype), torch.empty_like(weight)
        scales = torch.empty(*map(len, starts))
        for row, top in enumerate(starts[0]):
            for column, left in enumerate(starts[1]):
                area = slice(top, top + block[0]), slice(left, left + block[1])
                scales[row, column] = scale = (weight[area].abs().max() / 120).log2().ceil().exp2()
                codes[area] = (weight[area] / scale).to(dtype)
                rounded[area] = codes[area].float() * scale
        return {"weight": codes, suffix: store(scales), "input_scale": torch.tensor(0.5)}, rounded

    return encode


FP8 = scaled(), {"quant_method": "fp8", "activation_scheme": "dynamic"}


def save_bitsandbytes(plain, folder, **settings):
    """Quantize with transformers and bitsandbytes, and round the original's weights to match."""
    config = transformers.BitsAndBytesConfig(**settings)
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(plain, dtype=torch.float32, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    state = model.dequantize(torch.float32).state_dict()
    rewrite(plain, {name: state[name].float() for name in tensors_in(plain)})
    return str(folder)


def save_adapter(base, folder, **settings):
    """Save a random adapter with peft, and return the logits of the base with it."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]} | settings
    model = peft.get_peft_model(stock_model(base), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return logits_of(model)
