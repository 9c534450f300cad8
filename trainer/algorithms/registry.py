"""The table of algorithms: the advantage function and the loss for each value of `trainer.algorithm`."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from envlib.config import Algorithm, BaseEnvConfig, RunConfig, TrainerConfig
from envlib.types.group import all_equal
from trainer.algorithms.advantages import (
    AdvantageFn,
    AdvantageInputs,
    dr_grpo_advantage,
    grpo_advantage,
    rloo_advantage,
)
from trainer.algorithms.custom import custom_advantage, custom_loss, try_out
from trainer.algorithms.losses import LossFn, LossInputs, cispo, gspo, ppo


class AlgorithmSpec(NamedTuple):
    """The functions that define an algorithm. Its default aggregation and clip range are in the config."""

    advantage: AdvantageFn
    loss: LossFn


ALGORITHMS: dict[Algorithm, AlgorithmSpec] = {
    "grpo": AlgorithmSpec(grpo_advantage, ppo),
    "rloo": AlgorithmSpec(rloo_advantage, ppo),
    "dr_grpo": AlgorithmSpec(dr_grpo_advantage, ppo),
    "gspo": AlgorithmSpec(grpo_advantage, gspo),
    "cispo": AlgorithmSpec(grpo_advantage, cispo),
}


def advantages(rewards: list[float], algorithm: Algorithm) -> Tensor:
    """Return one group's advantages, [episodes] in float64. Equal rewards give advantages of exactly 0."""
    return _shipped_advantages(algorithm, AdvantageInputs(torch.tensor(rewards, dtype=torch.float64)))


def shipped(algorithm: Algorithm) -> AlgorithmSpec:
    """Return an algorithm's functions, with an advantage of exactly 0 for equal rewards."""
    return AlgorithmSpec(partial(_shipped_advantages, algorithm), ALGORITHMS[algorithm].loss)


def configured(config: TrainerConfig) -> AlgorithmSpec:
    """Return the algorithm's functions, or the user's own where the config names them."""
    spec = shipped(config.algorithm)
    return AlgorithmSpec(
        spec.advantage if config.advantage is None else custom_advantage(config.advantage),
        spec.loss if config.loss is None else custom_loss(config.loss),
    )


def check_user_functions(config: RunConfig) -> None:
    """Try the user's loss and advantage function on made-up inputs, so that a mistake shows at once."""
    trainer = config.trainer
    advantage, loss = configured(trainer)
    if trainer.advantage is not None:
        size = str(config.env[0].get("group_size") if config.env else None)
        episodes = int(size) if size.isdecimal() else BaseEnvConfig().group_size
        rewards, lengths = torch.linspace(0, 1, episodes, dtype=torch.float64), torch.arange(episodes) + 2
        group = AdvantageInputs(rewards, lengths, torch.zeros(episodes, dtype=torch.bool))
        try_out(f"trainer.advantage ({trainer.advantage})", partial(advantage, group))
    if trainer.loss is not None:
        old, sample_index = torch.linspace(-3, -1, 5), torch.tensor([0, 0, 0, 1, 1])
        inputs = LossInputs(
            logprobs=old.clone().requires_grad_(),
            old_logprobs=old,
            rollout_logprobs=old - 0.1,
            advantages=1.0 - 2 * sample_index,
            sample_index=sample_index,
            clip_low=trainer.clip_low,
            clip_high=trainer.clip_high,
            ref_logprobs=old - 0.2 if trainer.kl_coef else None,
            importance_weights=torch.ones(5),
            teacher_logprobs=old + 0.3 if config.teacher.enabled else None,
        )
        try_out(f"trainer.loss ({trainer.loss})", partial(loss, inputs))


def _shipped_advantages(algorithm: Algorithm, group: AdvantageInputs) -> Tensor:
    if all_equal(group.rewards.tolist()):
        return torch.zeros_like(group.rewards)
    return torch.as_tensor(ALGORITHMS[algorithm].advantage(group))
