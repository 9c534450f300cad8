"""A stock model across the ranks: FSDP2, and tensor and sequence parallelism through DTensor."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from envlib.errors import DistaffError
from modellib.routing import is_moe
from trainer.layers import layers_of
from trainer.ranks import Ranks
from trainer.scorer import Scorer

BY_TOKEN, WHOLE = Shard(1), Replicate()
STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "rowwise": partial(RowwiseParallel, output_layouts=BY_TOKEN),
}
COPIED = "replicated_with_grad_allreduce"


def shard(scorer: Scorer, ranks: Ranks, dtype: torch.dtype) -> None:
    """The model goes to the device a layer at a time, so it need not fit there whole."""
    layers = layers_of(scorer.model, "ranks")
    if ranks.tensor_size > 1:
        _split_layers(layers, _plan(scorer.model, ranks.tensor_size), ranks.mesh["tensor"])
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers, scorer]:
        fully_shard(module, mesh=ranks.mesh["data"], mp_policy=precision, reshard_after_forward=True)


def sum_partial_gradients(model: Any, ranks: Ranks) -> None:
    """A layer's parameter that is not split, such as a norm's, has seen only this rank's tokens or heads."""
    for layer in layers_of(model, "ranks") if ranks.tensor_size > 1 else []:
        for parameter in layer.parameters():
            if parameter.grad is not None and parameter.device_mesh.ndim == 1:
                dist.all_reduce(parameter.grad.to_local(), group=ranks.mesh.get_group("tensor"))


def whole(tensor: Tensor) -> Tensor:
    """All ranks must ask together."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def full_state(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's state dict, with these whole parameters. Tied names have the same tensor."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    state = model.state_dict(keep_vars=True)
    return {key: weights.get(names.get(id(value), key), value.detach()) for key, value in state.items()}


def share_of(tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a whole tensor."""
    if not isinstance(like, DTensor):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def _plan(model: Any, parts: int) -> dict[str, str]:
    """How each linear layer splits, by its name in a layer. transformers knows that for most models."""
    config = model.config.get_text_config()
    plan = {
        name.removeprefix("layers.*."): style for name, style in (config.base_model_tp_plan or {}).items()
    }
    if is_moe(model) or not set(STYLES) <= set(plan.values()) <= {*STYLES, COPIED}:
        raise DistaffError(
            f"the layers of this {config.model_type} model cannot be split. "
            "Leave trainer.tensor_parallel out: trainer.ranks alone shards any model"
        )
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if (getattr(config, key, None) or 0) % parts:
            raise DistaffError(
                f"trainer.tensor_parallel must divide the model's {key}, {getattr(config, key)}"
            )
    return {name: style for name, style in plan.items() if style != COPIED}


def _split_layers(layers: list[Any], plan: dict[str, str], mesh: DeviceMesh) -> None:
    """Attention and the MLP see every token with a part of their weights. Between them, a rank has a part
    of the tokens (Korthikanti et al., sequence parallelism)."""

    def move(source: Placement, target: Placement, hidden: Tensor) -> Tensor:
        return (
            DTensor.from_local(hidden, mesh, [source], run_check=False)
            .redistribute(mesh, [target])
            .to_local()
        )

    def move_input(module: nn.Module, source: Placement, target: Placement) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
            if args:
                return (move(source, target, args[0]), *args[1:]), named
            return args, named | {"hidden_states": move(source, target, named["hidden_states"])}

        module.register_forward_pre_hook(hook, with_kwargs=True)

    for layer in layers:
        parallelize_module(
            layer, mesh, {name: STYLES[style]() for name, style in plan.items()}, src_data_rank=None
        )
        for block in sorted({name.rpartition(".")[0] for name in plan}):
            move_input(layer.get_submodule(block), BY_TOKEN, WHOLE)
    move_input(layers[0], WHOLE, BY_TOKEN)
    layers[-1].register_forward_hook(lambda _, args, hidden: move(BY_TOKEN, WHOLE, hidden))
