"""Tiny checkpoints of each family and of each kind: multimodal, quantized, and adapters."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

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
