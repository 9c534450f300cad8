"""The operations of recurrent layers, with their state made explicit.

transformers builds linear attention, short convolutions and Mamba-2 from three functions, which have the same
names in every model's module. Each class here stands for one call of such a function. It can repeat that call
on any run of the tokens, from a given state, with the model's own function and so with its kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

CPU_SCAN_CHUNK = 64
"""The largest chunk of a Mamba-2 scan on a CPU, where the work and memory per token grow with the chunk."""


class Recurrence(Protocol):
    """An operation whose output for a token depends on the earlier tokens only through a fixed-size state."""

    inputs: Sequence[Tensor]
    """The arguments that have an entry for each token, all [batch, tokens, ...]."""

    def scan(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output, [batch, tokens, ...], and the state after the last token, [batch, ...].

        `state` is the state before the first token, or `None` at the start of a sequence. It is not modified.
        """

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """Decode one token of each sequence, and update `state` in place. There is no token dimension."""

    def result(self, output: Tensor) -> Any:
        """Return the output of all tokens in the form that the model's function would have."""


class ShortConvolution:
    """A causal depthwise convolution. Its state is its last few inputs."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **options: Any,
    ) -> None:
        self.inputs: Sequence[Tensor] = [hidden_states.transpose(1, 2)]
        self._function, self._options = function, options
        self._weight, self._bias, self._activation = weight, bias, activation
        self._dilation = options.get("dilation", 1)

    def scan(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        (hidden,), history = inputs, (self._weight.shape[-1] - 1) * self._dilation
        if state is None:
            state = hidden.new_zeros(len(hidden), history, hidden.shape[2])
        joined = torch.cat([state.to(hidden.dtype), hidden], dim=1)
        output = self._function(
            joined.transpose(1, 2), self._weight, self._bias, activation=self._activation, **self._options
        )
        return output.transpose(1, 2)[:, history:], joined[:, hidden.shape[1] :]

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        joined = torch.cat([state, inputs[0][:, None]], dim=1)
        state.copy_(joined[:, 1:])
        output = (joined[:, :: self._dilation].float() * self._weight.t()).sum(1)
        output = output if self._bias is None else output + self._bias
        return (ACT2FN[self._activation](output) if self._activation else output).to(joined.dtype)

    def result(self, output: Tensor) -> Tensor:
        return output.transpose(1, 2)


class GatedDeltaRule:
    """The linear attention of Gated DeltaNet (Yang et al.). Its state is [heads, key dim, value dim]."""

    def __init__(
        self,
        function: Callable[..., tuple[Tensor, Tensor]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        **options: Any,
    ) -> None:
        self.inputs: Sequence[Tensor] = [query, key, value, g, beta]
        self._function, self._options = function, options

    def scan(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = inputs
        options = self._options | {"initial_state": state, "output_final_state": True}
        return self._function(query, key, value, g=log_decay, beta=beta, **options)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        query, key, value, log_decay, beta = (part.float() for part in inputs)
        pair = torch.stack([query, key], dim=2)
        if self._options.get("use_qk_l2norm_in_kernel"):
            pair = pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query, key = pair.repeat_interleave(value.shape[1] // pair.shape[1], dim=1).split(1, dim=2)
        state.mul_(log_decay.exp()[..., None, None])
        correction = (value[:, :, None] - key @ state) * beta[..., None, None]
        state.addcmul_(key.mT, correction)
        return ((query @ state)[:, :, 0] * query.shape[-1] ** -0.5).to(inputs[0].dtype)

    def result(self, output: Tensor) -> tuple[Tensor, None]:
        return output, None


class Mamba2Scan:
    """The selective scan of Mamba-2 (Dao and Gu). Its state is [heads, head dim, state size]."""

    def __init__(
        self,
        function: Callable[..., tuple[Tensor, Tensor]],
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        **options: Any,
    ) -> None:
        self.inputs: Sequence[Tensor] = [hidden_states, dt, B, C]
        self._function, self._decay_rate, self._options = function, A, options
        if hidden_states.is_cpu:
            options["chunk_size"] = min(options["chunk_size"], CPU_SCAN_CHUNK)

    def scan(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden, time_step, write, read = inputs
        options = self._options | {"initial_states": state, "return_final_states": True}
        return self._function(hidden, time_step, self._decay_rate, write, read, **options)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        (hidden, time_step, *projections), option = (part.float() for part in inputs), self._options.get
        write, read = (
            part.repeat_interleave(hidden.shape[1] // part.shape[1], dim=1) for part in projections
        )
        time_step = time_step if (bias := option("dt_bias")) is None else time_step + bias
        time_step = softplus(time_step) if option("dt_softplus") else time_step
        time_step = time_step.clamp(*option("dt_limit", (0.0, torch.inf)))
        state.mul_((time_step * self._decay_rate).exp()[..., None, None])
        state.addcmul_((hidden * time_step[..., None])[..., None], write[:, :, None])
        output = (read[:, :, None] @ state.mT)[:, :, 0]
        return output if (skip := option("D")) is None else output + hidden * skip[:, None]

    def result(self, output: Tensor) -> Tensor:
        return output


RECURRENCES: dict[str, Callable[..., Recurrence]] = {
    "causal_conv1d_fn": ShortConvolution,
    "torch_chunk_gated_delta_rule": GatedDeltaRule,
    "mamba2_chunk_scan": Mamba2Scan,
}
"""The classes, by the names of transformers' functions. Each takes the function and then its arguments."""
