"""One training step: a batch of groups in, updated weights and their metrics out."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from envlib.config import TrainerConfig
from envlib.group import ScoredDataGroup
from modellib.loading import pick_dtype
from modellib.routing import Routers
from trainer.lora import adapter_off
from trainer.maths import kl, policy_loss
from trainer.recompute import recompute_layers
from trainer.rows import Row, row_to_score, training_rows
from trainer.scorer import Scorer

log = logging.getLogger("distaff")

PASS_TOKENS = {"cpu": 2048, "cuda": 16384}


@dataclass
class Pass:
    rows: list[Row]
    old: Tensor | None = None
    """Log-probabilities from before the step. The first update needs no extra pass for them."""


class Means:
    """Running means by name."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, name: str, values: Tensor) -> None:
        self._totals[name][0] += values.detach().sum().item()
        self._totals[name][1] += values.numel()

    def count(self, name: str) -> float:
        return self._totals[name][1]

    def result(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self._totals.items() if count}


class Learner:
    """`model` has the fp32 master weights. `reference` is the starting model, for a KL term.

    With LoRA the model has its adapter already, and is its own reference with that turned off.
    """

    def __init__(self, model: Any, config: TrainerConfig, reference: Any = None) -> None:
        self.model, self.config = model, config
        self.dtype = pick_dtype(config.dtype, model.device)
        self.routers = Routers(model) if config.routing_replay else None
        self._policy = Scorer(model, self.dtype, config.prefix_tree, self.routers)
        self._reference = self._policy if reference is model else None
        if reference is not None and reference is not model:
            self._reference = Scorer(reference, self.dtype, self._policy.uses_tree)
        if config.gradient_checkpointing:
            recompute_layers(model, self.routers)
        self._budget = config.micro_batch_tokens or PASS_TOKENS[model.device.type]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": config.weight_decay},
                {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
            ],
            lr=config.learning_rate,
            betas=config.betas,
            fused=True,
        )

    def step(self, groups: Sequence[ScoredDataGroup], version: int) -> dict[str, float]:
        """Train on a batch. `version` is that of the weights now, by which tokens are fresh or stale."""
        count = min(self.config.updates_per_step, len(groups))
        updates = [self.plan(groups[index::count]) for index in range(count)]
        with torch.no_grad():
            for later in (one for passes in updates[1:] for one in passes):
                later.old = self._policy.logprobs(later.rows)
        means, skipped = Means(), 0
        for passes in updates:
            loss = self.backward(passes, version, means)
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.max_grad_norm)
            if norm.isfinite():
                self.optimizer.step()
                means.add("train/loss", loss)
                means.add("train/grad_norm", norm)
            else:
                log.warning("an update was skipped, because its gradient is not finite")
                skipped += 1
            self.optimizer.zero_grad()
        fresh = {"train/fresh_tokens": means.count("train/logprob_gap")}
        return means.result() | fresh | ({"train/skipped_updates": skipped} if skipped else {})

    @torch.no_grad()
    def score(self, tokens: list[int], start: int, temperature: float) -> list[float]:
        """The log-probabilities of `tokens[start:]`, as a step would compute them."""
        return self._policy.logprobs([row_to_score(tokens, start, temperature)]).tolist()

    def plan(self, groups: Sequence[ScoredDataGroup]) -> list[Pass]:
        rows = training_rows(
            groups, self.config.algorithm, self.config.aggregation, self.config.routing_replay
        )
        return [Pass(part) for part in self._policy.passes(rows, self._budget)]

    def backward(self, passes: list[Pass], version: int, means: Means) -> Tensor:
        """Add one update's gradient to the model, a pass at a time, and return its loss."""
        config, total = self.config, torch.zeros((), device=self.model.device)
        for one in passes:
            reference = self._reference_logprobs(one.rows)
            new = self._policy.logprobs(one.rows)
            old = new.detach() if one.old is None else one.old
            sampler = self._per_token(one.rows, "sampler_logprobs")
            known = ~sampler.isnan()  # without the sampler's values there can be no off-policy correction
            advantage = self._per_token(one.rows, "advantage")
            losses = policy_loss(
                new, old, sampler.where(known, old), advantage, config.clip_low, config.clip_high
            )
            if reference is not None:
                divergence = kl(new, reference, config.kl_estimator)
                losses = losses + config.kl_coef * divergence
                means.add("train/kl", divergence)
            loss = (losses * self._per_token(one.rows, "weight")).sum()
            loss.backward()
            total += loss.detach()

            gap, ratio = (old - sampler).abs(), (new.detach() - old).exp()
            fresh = self._per_token(one.rows, "versions") == version
            means.add("train/logprob_gap", gap[known & fresh])
            means.add("train/logprob_gap_stale", gap[known & ~fresh])
            clipped = torch.where(advantage > 0, ratio > 1 + config.clip_high, ratio < 1 - config.clip_low)
            means.add("train/clip_fraction", clipped & (advantage != 0))
            for row in one.rows if config.routing_replay else []:
                replayed = torch.arange(len(row.inputs)) < (0 if row.routes is None else len(row.routes))
                means.add("train/replayed_share", replayed)
        return total

    @torch.no_grad()
    def _reference_logprobs(self, rows: list[Row]) -> Tensor | None:
        if self._reference is None:
            return None
        with adapter_off(self.model) if self._reference is self._policy else nullcontext():
            return self._reference.logprobs(
                [replace(row, routes=None) for row in rows]
            )  # it has its own experts

    def _per_token(self, rows: list[Row], field: str) -> Tensor:
        values = np.concatenate([np.broadcast_to(getattr(row, field), row.places.shape) for row in rows])
        return torch.as_tensor(values, dtype=torch.float32, device=self.model.device)
