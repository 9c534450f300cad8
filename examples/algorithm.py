"""A loss and an advantage function of your own. Train with `distaff run examples/algorithm.yaml`."""

from torch import Tensor

from trainer.algorithms.advantages import AdvantageInputs
from trainer.algorithms.losses import LossInputs


def above_median(group: AdvantageInputs) -> Tensor:
    """Use the group's median as the baseline."""
    return group.rewards - group.rewards.median()


def reinforce(inputs: LossInputs) -> Tensor:
    """REINFORCE without clipping, with the configured off-policy correction."""
    assert inputs.importance_weights is not None
    return -inputs.advantages * inputs.logprobs * inputs.importance_weights
