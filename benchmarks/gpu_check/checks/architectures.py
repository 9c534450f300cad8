"""The prefix tree's gradient for models with recurrent layers, learned sinks or soft caps."""

from importlib.util import find_spec
from typing import Any

import torch

from envlib.config import TrainerConfig
from gpu_check.batches import branching_batch
from gpu_check.comparison import check_fp32_and_bf16, reference_gradient
from gpu_check.context import Context, require
from gpu_check.models import cast_parameters, correctness_shape, random_model
from modellib.architectures.recurrent_layers import replace_recurrent_functions
from modellib.attention import enable_packed_attention
from modellib.moe_routers import is_moe
from trainer.learner import Learner

KERNEL_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def linear_attention(context: Context) -> None:
    width = correctness_shape(context)["head_dim"]
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    widths = {"linear_key_head_dim": width, "linear_value_head_dim": width}
    _check(context, "qwen3_5_text", HYBRID | heads | widths, always_compile=True)


def mamba(context: Context) -> None:
    shape = correctness_shape(context)
    scan = {"mamba_n_heads": shape["hidden_size"] // 32, "mamba_d_state": shape["head_dim"]}
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256}
    _check(context, "granitemoehybrid", HYBRID | scan | dense | {"attention_multiplier": 0.1})


def sinks(context: Context) -> None:
    """Every token uses both experts, so that rounding cannot change the routing."""
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    _check(context, "gpt_oss", experts | {"head_dim": 64, "sliding_window": 16 if context.small else 128})


def soft_caps(context: Context) -> None:
    """The caps are so low that they matter with small random weights."""
    caps = {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0}
    _check(context, "gemma2", caps | {"sliding_window": 16 if context.small else 128})


def _check(context: Context, kind: str, changes: dict[str, Any], always_compile: bool = False) -> None:
    """Check in eager fp32 with chunks and activation checkpointing, and then in bf16 as a GPU run trains.

    Tracing takes most of the time, so the small mode compiles only with `always_compile`.
    """
    shape, batch = correctness_shape(context) | changes, branching_batch(context, 600)

    def build_model(**options: Any) -> Any:
        model = random_model(context, shape, kind, **options)
        for name, parameter in model.named_parameters():
            if name.endswith(".A_log"):  # a new layer forgets so quickly that a wrong state would not show
                parameter.data.uniform_(-6, -1)
        return model

    def build_learner(dtype: str) -> Learner:
        model = build_model()
        if dtype == "float32":
            settings = {"gradient_checkpointing": True, "micro_batch_tokens": 96 if context.small else 768}
        else:
            settings = {"compile": not is_moe(model) and (always_compile or not context.small)}
        return Learner(model, TrainerConfig.model_validate({"dtype": dtype, "compile": False} | settings))

    stock_model = build_model(attn_implementation="eager")
    if replace_recurrent_functions(stock_model):  # the kernel packages would round the fp32 reference
        context.record("kernel_packages", ", ".join(filter(find_spec, KERNEL_PACKAGES)) or "none")
    exact, reference_bf16 = (reference_gradient(stock_model, batch, bf16) for bf16 in (False, True))
    check_fp32_and_bf16(context, batch, build_learner, exact, reference_bf16)
    reason = enable_packed_attention(cast_parameters(build_model(), torch.bfloat16))
    require(reason is None, f"the embedded server would have no cache in bf16: {reason}")
