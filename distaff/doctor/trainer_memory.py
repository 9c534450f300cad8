"""Estimates the trainer's memory use on one device from a model's config.json."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import torch

from envlib.config import TrainerConfig
from envlib.config.fields import resolve_dtype
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.pretrained import base_folder
from modellib import onednn
from modellib.architectures.recurrences import CPU_SCAN_CHUNK
from modellib.attention import QUERY_BLOCK
from modellib.checkpoints.auto_model import empty_model
from modellib.checkpoints.four_bit import BYTES_PER_WEIGHT
from modellib.checkpoints.multimodal import text_linear_layers
from modellib.llama_style import ARCHITECTURES
from modellib.moe_routers import is_moe
from trainer.batching.micro_batches import max_tree_nodes
from trainer.model.cpu_lm_head import VOCABULARY_BLOCK
from trainer.model.lm_head import HEAD_SLICE
from trainer.oom import MICRO_BATCH_TOKENS

COMPILED_SHARE = 2 / 3
"""The fraction of a layer's activations that is still saved for the backward pass under `torch.compile`."""
RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a model that determine its memory use."""

    config: Any
    parameters: int
    embedding_parameters: int
    """The number of parameters in the input embedding and the LM head."""
    linear_layers: list[tuple[str, int]]
    """For each linear layer, its name and `in_features + out_features`."""
    linear_parameters: int = 0
    """The number of weights in those layers, which `trainer.load_in_4bit` quantizes."""

    @classmethod
    def of(cls, name: str) -> Self:
        """Build the model on the meta device to measure it. No weights are downloaded or read."""
        folder = base_folder(name, weights=False)
        try:
            model = empty_model(folder)
        except Exception as error:  # a damaged file or an unknown architecture can raise nearly anything
            raise DistaffError(f"the config.json of '{name}' did not load: {first_line(error)}") from None
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        layers = {path: model.get_submodule(path) for path in text_linear_layers(model)}
        return cls(
            model.config.get_text_config(),
            model.num_parameters(),
            sum(weight.numel() for weight in embeddings),
            [(path.rpartition(".")[2], sum(layer.weight.shape)) for path, layer in layers.items()],
            sum(layer.weight.numel() for layer in layers.values()),
        )

    def bytes_in_4bit(self, dtype_bytes: int, ranks: int = 1) -> float:
        """Return the size of the weights on one rank with 4-bit loading. No 4-bit layer is sharded."""
        others = dtype_bytes * (self.parameters - self.linear_parameters)
        return BYTES_PER_WEIGHT * self.linear_parameters + others / ranks

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def recurrent_layers(self) -> int:
        """The number of layers that have a convolution or a scan instead of attention."""
        return sum(kind in RECURRENT_LAYER_TYPES for kind in getattr(self.config, "layer_types", None) or [])

    @property
    def scan(self) -> tuple[int, int, int]:
        """A recurrent layer's heads, and the widths of a head's keys and values. All are 0 without a scan."""
        if heads := self._setting("linear_num_value_heads", 0):
            return heads, self.config.linear_key_head_dim, self.config.linear_value_head_dim
        return (
            self._setting("mamba_n_heads", 0),
            self._setting("mamba_d_state", 0),
            self._setting("mamba_d_head", 0),
        )

    @property
    def query_width(self) -> int:
        return self.config.num_attention_heads * self._head_width

    @property
    def key_width(self) -> int:
        return self._setting("num_key_value_heads", self.config.num_attention_heads) * self._head_width

    @property
    def mlp_width(self) -> int:
        """The MLP's hidden width, summed over the experts that one token is routed to."""
        dense = self._setting("intermediate_size", 4 * self.config.hidden_size)
        routed = self._setting("moe_intermediate_size", dense) * self._setting("num_experts_per_tok", 1)
        shared = self._setting("shared_intermediate_size", 0)
        return routed + self._setting("shared_expert_intermediate_size", shared)

    @property
    def kv_elements(self) -> int:
        """The number of elements in one token's keys and values, over all attention layers."""
        return 2 * (self.layers - self.recurrent_layers) * self.key_width

    @property
    def _head_width(self) -> int:
        return self._setting("head_dim", self.config.hidden_size // self.config.num_attention_heads)

    def _setting(self, key: str, default: int) -> int:
        return getattr(self.config, key, None) or default


def dtype_size(dtype: str, gpu: bool) -> int:
    """Return the size in bytes of a config's dtype. A GPU is assumed to support bf16."""
    return getattr(torch, resolve_dtype(dtype, native_bf16=gpu)).itemsize


def persistent_bytes(shape: ModelShape, config: TrainerConfig, gpu: bool) -> dict[str, float]:
    """Return the bytes that one rank holds at all times, by component."""
    trained = _trained_per_rank(shape, config)
    frozen = dtype_size(config.dtype, gpu) * _parameters_per_rank(shape, config) if config.lora_rank else 0
    if config.load_in_4bit:
        frozen = shape.bytes_in_4bit(dtype_size(config.dtype, gpu), config.ranks)
    optimizer_state = (8 if config.optimizer == "adamw" else 2.04) * trained
    reference = {"KL reference": 4 * trained} if config.kl_coef and not config.lora_rank else {}
    return {"weights": frozen + 4 * trained, "optimizer state": optimizer_state} | reference


def step_bytes(shape: ModelShape, config: TrainerConfig, gpu: bool, longest_sample: int) -> dict[str, float]:
    """Return the peak bytes that a training step adds to `persistent_bytes`, by component."""
    dtype_bytes, tp_size = dtype_size(config.dtype, gpu), config.tensor_parallel
    device_type = "cuda" if gpu else "cpu"
    tokens, vocabulary = config.micro_batch_tokens or MICRO_BATCH_TOKENS[device_type], shape.config.vocab_size
    parts = {"gradients": 4 * _trained_per_rank(shape, config)}
    fused = _uses_cpu_kernels(config, gpu) and not getattr(shape.config, "final_logit_softcapping", None)
    if config.ranks > 1:  # FSDP gathers the LM head and two layers at a time, with their gradients
        layer = (shape.parameters - shape.embedding_parameters) / shape.layers / tp_size
        parts["gathered weights"] = (shape.embedding_parameters + 2 * layer) * (2 * dtype_bytes + 4)
    elif not config.lora_rank and not fused:  # the LM head's gradient needs two temporary copies
        in_bf16 = 2 * shape.parameters if dtype_bytes == 2 else 0
        parts["working copies"] = in_bf16 + 2 * dtype_bytes * vocabulary * shape.config.hidden_size
    if config.prefix_tree:
        if fused:
            parts["logits"] = 12 * tokens * min(vocabulary, VOCABULARY_BLOCK)
        else:
            parts["logits"] = 12 * min(tokens, HEAD_SLICE[device_type]) * vocabulary
        if not gpu and getattr(shape.config, "attn_logit_softcapping", None):
            parts["attention logits"] = 20 * shape.config.num_attention_heads * QUERY_BLOCK * longest_sample
        tree_tokens = max_tree_nodes(longest_sample, tokens)
        parts["chunked keys and values"] = tree_tokens * shape.kv_elements * (dtype_bytes + 4) / tp_size
    else:
        tokens = max(tokens, longest_sample)
        parts["logits"] = (12 + dtype_bytes) * tokens * vocabulary
    return parts | {"activations": tokens * _activation_bytes(shape, config, gpu) / tp_size}


def _uses_cpu_kernels(config: TrainerConfig, gpu: bool) -> bool:
    """Return whether the trainer uses the blockwise LM head and, if the model allows it, fused layers."""
    in_fp32 = dtype_size(config.dtype, gpu) == 4
    return onednn.AVAILABLE and not gpu and in_fp32 and config.ranks == 1 and config.prefix_tree


def _trained_per_rank(shape: ModelShape, config: TrainerConfig) -> float:
    """Return an upper bound on the number of trained parameters in one rank's shard."""
    if not config.lora_rank:
        return _parameters_per_rank(shape, config)
    widths = [width for name, width in shape.linear_layers if name in (config.lora_targets or [name])]
    # Tensor parallelism splits only one of an adapter's two matrices.
    return config.lora_rank * sum(widths) * config.tensor_parallel / config.ranks


def _parameters_per_rank(shape: ModelShape, config: TrainerConfig) -> float:
    """Return the size of one rank's shard. Tensor parallelism does not split the embedding or LM head."""
    return (shape.parameters + shape.embedding_parameters * (config.tensor_parallel - 1)) / config.ranks


def _activation_bytes(shape: ModelShape, config: TrainerConfig, gpu: bool) -> float:
    """Return the bytes of activations that are saved for the backward pass, per token."""
    dtype_bytes, width = dtype_size(config.dtype, gpu), shape.config.hidden_size
    attention = shape.query_width + shape.key_width
    norms = 16 * width + 8 * attention * shape.config.model_type.startswith(("qwen3", "gemma3"))
    # Each linear layer keeps its input. Under autocast, each keeps its own copy.
    inputs = (5 if dtype_bytes == 2 else 2) * width
    if config.lora_rank and dtype_bytes == 2:
        inputs += shape.query_width + shape.mlp_width
    layer: float = norms + dtype_bytes * (inputs + 2 * attention + 4 * shape.mlp_width)
    if shape.config.model_type.startswith("gemma"):  # it also has a norm after each block
        layer += 16 * width
    elif shape.config.model_type == "gpt_oss":
        # Sinks need wider copies of the heads. The experts clamp their gates, and ignore autocast.
        routed = 3 * shape.config.num_experts_per_tok * width + 7 * shape.mlp_width
        layer += dtype_bytes * (2 * attention - 4 * shape.mlp_width) + 4 * routed
    largest = layer
    if shape.recurrent_layers:
        recurrent = 16 * width + dtype_bytes * (inputs + 4 * shape.mlp_width)
        recurrent += _recurrence_bytes(shape, dtype_bytes, gpu)
        largest = max(layer, recurrent)
        layer += (recurrent - layer) * shape.recurrent_layers / shape.layers
    compiled = config.compiles(gpu, config.prefix_tree, is_moe(shape))
    kept = layer * (COMPILED_SHARE if compiled else 1)
    fusable = _uses_cpu_kernels(config, gpu) and shape.config.model_type in ARCHITECTURES
    if fusable and not (compiled or config.lora_rank):
        kept = largest = layer - 4 * (4 * width + 2 * shape.mlp_width)
    if not config.gradient_checkpointing:
        return (shape.layers + 1) * kept
    # A checkpointed layer keeps only its input, and one layer at a time is recomputed.
    count = min(config.checkpointed_layers or shape.layers, shape.layers)
    inputs = count * width * (dtype_bytes if config.lora_rank or config.ranks > 1 else 4)
    return inputs + (shape.layers - count) * kept + 1.25 * largest


def _recurrence_bytes(shape: ModelShape, dtype_bytes: int, gpu: bool) -> float:
    """Return the bytes per token that a recurrent layer's convolution, scan and gate save."""
    heads, keys, values = shape.scan
    if not heads:
        return 6 * dtype_bytes * shape.config.hidden_size
    delta_rule = hasattr(shape.config, "linear_num_value_heads")
    around = heads * (dtype_bytes * (2 * keys * delta_rule + 6 * values) + 16 * values)
    if gpu and dtype_bytes == 2 and find_spec("fla" if delta_rule else "mamba_ssm"):
        return around + heads * dtype_bytes * (2 * keys + values + CPU_SCAN_CHUNK)
    # transformers' torch code keeps fp32 copies of the inputs, matrices over a chunk, and each chunk's state.
    chunk = shape.config.mamba_chunk_size if gpu and not delta_rule else CPU_SCAN_CHUNK
    copies = 9 * keys + 4 * values if delta_rule else 4 * keys + 4 * values
    return around + 4 * heads * (copies + 4 * chunk + 2 * keys * values / chunk)
