"""Calls the hooks of an Atropos environment in the order that Atropos does."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from envlib.atropos.siblings import stopping_siblings
from envlib.env.base import BaseEnv
from envlib.env.episode_runner import EpisodeRunner
from envlib.env.scored_items import Item, is_filled, warn_of_unknown_key
from envlib.env.timeouts import time_limit
from envlib.types.episode import NO_LOSS
from envlib.types.group import ATROPOS_KEYS, ScoredDataGroup

log = logging.getLogger("distaff")

_GROUP_KEYS = (*ATROPOS_KEYS, "errors", "temperature")
"""The keys that are taken from a dict. Any other may mean something else to an Atropos environment."""


class AtroposEpisodeRunner(EpisodeRunner):
    """Runs the items of an Atropos environment, at most `workers` at once, and calls its checkpoint hooks."""

    def __init__(self, env: BaseEnv, workers: int) -> None:
        super().__init__(env, BaseEnv)
        self.slots = asyncio.Semaphore(max(1, workers))
        self._saved_step: int | None = None
        self._log_failed = False

    def on_run_update(self, name: str, run_dir: str, version: int, final_step: int) -> None:
        if self._saved_step is None:
            self.env.wandb_prepend, self.env.checkpoint_dir, self.env.curr_step = name, run_dir, final_step
            if final_step:
                self.env.load_checkpoint()
        elif final_step > self._saved_step:
            self.env.save_checkpoint(final_step)
        self._saved_step, self.env.curr_step = final_step, max(self.env.curr_step, version)

    async def collect(self, item: Item) -> tuple[Any, list[Item]]:
        if item is None:
            return None, []
        item = self.copy_task(item)
        try:
            async with self.slots, time_limit(self.env.config.worker_timeout):
                with stopping_siblings():
                    result, backlog = await self.env.collect_trajectories(item)
                    result = await self.env.postprocess_histories(result) if result else None
        finally:
            await self.env.cleanup()
        groups = [group for group in (result if isinstance(result, list) else [result]) if group]
        return [await self._finalize_group(group, item) for group in groups], backlog

    async def _finalize_group(self, group: Mapping[str, Any] | ScoredDataGroup, item: Item) -> dict[str, Any]:
        """Log a group, and return it without the environment's private keys and without empty values."""
        data = _known_fields(group)
        if data.get("tokens"):
            if self.env.config.include_messages and "messages" not in data:
                texts = map(self.env.tokenizer.decode, data["tokens"])
                data["messages"] = [[{"role": "user", "content": text}] for text in texts]
            self.env.completion_lengths += [sum(label != NO_LOSS for label in mask) for mask in data["masks"]]
            await self.env.add_rollouts_for_wandb(group, item)
        return data

    async def _call_log_hook(self) -> None:
        """Call `wandb_log`, and tolerate a failure.

        Atropos calls that hook only after a whole step's groups, so it may fail after a single group.
        """
        try:
            await self.env.wandb_log({})
        except Exception:
            if not self._log_failed:
                log.warning("wandb_log failed. It is tried again after each group", exc_info=True)
            self._log_failed = True


def _known_fields(group: Mapping[str, Any] | ScoredDataGroup) -> dict[str, Any]:
    """Return the fields that a hook has filled, and warn of the other keys."""
    filled = {key: value for key, value in dict(group).items() if is_filled(value)}
    if isinstance(group, ScoredDataGroup):
        if "temperature" not in group.model_fields_set:
            del filled["temperature"]
        return filled
    for key in filled.keys() - _GROUP_KEYS:
        warn_of_unknown_key(key, "a group", _GROUP_KEYS)
    return {key: value for key, value in filled.items() if key in _GROUP_KEYS}
