"""Shards a stock model across the ranks with FSDP2, on top of any tensor parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard

from envlib.runtime.errors import DistaffError
from modellib.architectures.recurrent_layers import has_recurrent_layers
from modellib.deferred import materialize
from modellib.moe_routers import is_moe
from trainer.distributed.collectives import AllGather, ReduceScatter
from trainer.distributed.dtensor import region_of
from trainer.distributed.tensor_parallel import COLWISE, ROWWISE, split_layers
from trainer.distributed.world import World
from trainer.model.layers import require_decoder_layers
from trainer.model.logprobs import LogprobModel

STYLES = {COLWISE, ROWWISE}
REPLICATED_STYLE = "replicated_with_grad_allreduce"
"""transformers' style for a parameter that is replicated, and whose gradient is summed over the ranks."""
BY_TOKEN, WHOLE = Shard(1), Replicate()
"""The DTensor placements that describe activations between tensor-parallel blocks, and inside them."""


def shard(root: LogprobModel, world: World, dtype: torch.dtype) -> None:
    """Shard a `LogprobModel` onto the ranks' devices.

    If its model came from `open_model`, each rank then reads only its own shard from the files.
    """
    layers = require_decoder_layers(root.model, "ranks")
    if world.tp_size > 1:
        split_layers(layers, _plan(root.model, world.tp_size), world)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers, root]:
        sharded: Any = fully_shard(
            module, mesh=world.mesh["data"], mp_policy=precision, reshard_after_forward=True
        )
        sharded.set_custom_all_gather(AllGather(world, "data"))
        sharded.set_custom_reduce_scatter(ReduceScatter(world, "data"))
    materialize(root, root.model, world.device, region_of)


def sum_partial_gradients(model: Any, world: World) -> None:
    """All-reduce the gradients of the layers' parameters that tensor parallelism replicates.

    Such a parameter, for example a norm's weight, has seen only this rank's tokens or heads.
    """
    gradients = [
        parameter.grad.to_local()
        for layer in (require_decoder_layers(model, "ranks") if world.tp_size > 1 else [])
        for parameter in layer.parameters()
        if parameter.grad is not None and parameter.device_mesh.ndim == 1
    ]
    if gradients:
        with world.collective("tensor") as group:
            for gradient in gradients:
                dist.all_reduce(gradient, group=group)


def _plan(model: Any, tp_size: int) -> dict[str, str]:
    """Return each linear layer's tensor-parallel style by its name in a layer, from transformers' plan."""
    config = model.config.get_text_config()
    # transformers 5.17 also lists a tied embedding, which is not split here.
    plan = {
        name.removeprefix("layers.*."): style
        for name, style in (config.base_model_tp_plan or {}).items()
        if name.startswith("layers.*.")
    }
    known_styles = STYLES <= set(plan.values()) <= {*STYLES, REPLICATED_STYLE}
    if is_moe(model) or has_recurrent_layers(model) or not known_styles:
        raise DistaffError(
            f"the layers of this {config.model_type} model cannot be split. "
            "Remove trainer.tensor_parallel: trainer.ranks alone shards any model"
        )
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if (size := getattr(config, key, None) or 0) % tp_size:
            raise DistaffError(f"trainer.tensor_parallel must divide the model's {key}, {size}")
    return {name: style for name, style in plan.items() if style != REPLICATED_STYLE}
