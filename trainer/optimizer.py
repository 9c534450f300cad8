"""AdamW, in 32 or 8 bits and on whole or sharded weights, and its moments on disk."""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from envlib.config import TrainerConfig
from envlib.errors import DistaffError, first_line
from trainer.ranks import Ranks
from trainer.sharding import share_of, whole


def make_optimizer(model: Any, config: TrainerConfig) -> Optimizer:
    # A fused kernel takes tensors of one mesh only.
    kinds: dict[tuple[bool, Any], list[Tensor]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            kinds[parameter.ndim >= 2, getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [
        {"params": parameters, "weight_decay": config.weight_decay * is_matrix}
        for (is_matrix, _), parameters in kinds.items()
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, config.learning_rate, config.betas, fused=True)
    try:
        from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit
    except ImportError as error:
        raise DistaffError(
            f"trainer.optimizer is {config.optimizer}. Install Distaff with its [8bit] extra "
            f"({first_line(error)})"
        ) from None
    paged = config.optimizer == "paged_adamw_8bit" and model.device.type == "cuda"
    return (PagedAdamW8bit if paged else AdamW8bit)(groups, config.learning_rate, config.betas)


def clip_gradient(optimizer: Optimizer, limit: float) -> Tensor:
    """Scale it down to the limit, and return the norm that it had."""
    groups = [[one for one in group["params"] if one.grad is not None] for group in optimizer.param_groups]
    norms = [whole(torch.nn.utils.get_total_norm([one.grad for one in group])) for group in groups if group]
    norm = torch.stack(norms).norm()
    if norm > limit:
        for group in groups:
            torch.nn.utils.clip_grads_with_norm_(group, limit, norm)
    return norm


def moment_files(folder: Path, count: int) -> list[Path]:
    return [folder / ("state.safetensors" if count == 1 else f"state-{n}.safetensors") for n in range(count)]


def save_moments(folder: Path, model: Any, optimizer: Optimizer, ranks: Ranks) -> None:
    """Each rank writes a file, and each tensor is whole in one of them. So any number can load them."""
    own, sizes = {}, [0] * ranks.size
    for name, parameter in model.named_parameters():
        writer = sizes.index(min(sizes))
        for part, value in sorted(optimizer.state.get(parameter, {}).items()):
            tensor = whole(torch.as_tensor(value))
            sizes[writer] += tensor.nbytes
            if writer == ranks.rank:
                # Parameters share their tables of 8-bit codes, and a file cannot hold a tensor twice.
                own[f"{name}/{part}"] = tensor.to("cpu", copy=part.startswith("qmap"))
    save_file(own, moment_files(folder, ranks.size)[ranks.rank])
    ranks.wait_for_all()


def load_moments(paths: list[Path], model: Any, optimizer: Any) -> None:
    """The learning rate and the other settings stay the config's."""
    places = {
        parameter: (group, group_number, number)
        for group_number, group in enumerate(optimizer.param_groups)
        for number, parameter in enumerate(group["params"])
    }
    with ExitStack() as stack:
        for file in [stack.enter_context(safe_open(path, "pt")) for path in paths]:
            for key in file.keys():  # noqa: SIM118
                name, _, part = key.rpartition("/")
                parameter, saved = model.get_parameter(name), file.get_tensor(key)
                state = optimizer.state[parameter]
                if isinstance(optimizer, torch.optim.AdamW):
                    saved = saved.to(parameter.device, copy=True)
                    state[part] = saved if part == "step" else share_of(saved, parameter).clone()
                    continue
                if not state:  # its own buffers, which may be paged
                    group, *numbers = places[parameter]
                    optimizer.init_state(group, parameter, *numbers)
                state[part] = int(saved) if part == "step" else state[part].copy_(saved)
