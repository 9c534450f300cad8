"""Gives each sequence that a hook has built the temperature at which it was sampled."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from envlib.env.call_matching import CallMatcher, Match
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.warn_once import warn_once
from envlib.types.group import ScoredDataGroup
from envlib.types.sampled_calls import SampledCall
from envlib.types.ticket import current_ticket

MIN_TEMPERATURE = 0.01
"""Below this, vLLM samples greedily or at another temperature than it was asked for."""


def check_default_temperature(temperature: float | None) -> None:
    """Refuse an `env.temperature` that cannot be trained at. An Atropos config accepts any value."""
    if temperature is not None and not MIN_TEMPERATURE <= temperature < math.inf:
        raise DistaffError(
            f"env.temperature is {temperature:g}, and what is sampled at it cannot be trained on. Set it to "
            f"{MIN_TEMPERATURE} or more. A call that is not trained on can pass temperature=0 itself"
        )


def assign_temperatures(
    group: ScoredDataGroup,
    is_stated: bool,
    calls: Sequence[SampledCall],
    default: float,
    tokenizer: Callable[[], Any],
) -> None:
    """Set a valid group's `temperature`, and also its `overrides` if its sequences' temperatures differ.

    A sequence gets the temperature that the hook states for it, or else that of the calls that sampled it.
    If no call matches it, it gets that of the task's training calls.

    Args:
        group: The group that a hook returned.
        is_stated: Whether the hook has set `group.temperature` itself.
        calls: The calls that were made for the group's task.
        default: The temperature if the task made no training call.
        tokenizer: Returns the tokenizer, which is needed only if the calls differ in their settings.

    Raises:
        Unreachable: If a sequence has no single temperature to be trained at. The hook is at fault and the
            task is not, so this ends the command.
    """
    indices = range(len(group.tokens))
    stated = [group.temperature_of(i) if is_stated else group.stated_temperature_of(i) for i in indices]
    if is_stated and stated and group.temperature not in stated:
        warn_once("a group's temperature is ignored, as its overrides or generation_params state another")
    usual = [value for value in current_ticket.get().temperatures if value >= MIN_TEMPERATURE] or [default]
    in_use = {*usual, *stated, *(call.temperature for call in calls)} - {None}
    matches: list[list[list[Match]]] = [[] for _ in indices]
    if calls and (len(in_use) > 1 or any(call.skewed_by for call in calls)):
        matcher = CallMatcher(calls, tokenizer())
        matches = [list(matcher.matches(*_sequence(group, index))) for index in indices]
    candidates = [_candidates(runs) if runs else sorted(set(usual)) for runs in matches]
    _share_among_twins(group, [index for index in indices if matches[index]], candidates)

    temperatures: list[float] = []
    for index, runs, possible in zip(indices, matches, candidates, strict=True):
        if stated[index] is not None:
            temperatures.append(float(stated[index]))
        elif (problem := _problem(runs, possible)) is None:
            temperatures.append(float(possible[0]))
        elif group.override_of(index).get("set_advantage_to_zero"):  # such as a greedy baseline
            temperatures.append(float(usual[0]))
            continue
        else:
            raise Unreachable(
                f"sequence {index} of task {current_ticket.get().number} cannot be trained on, because "
                f'{problem}. The hook can also state one to train at, as {{"temperature": T}} in `overrides`'
            )
        _warn_of_mismatch(runs, temperatures[-1])
    group.temperature = temperatures[0] if temperatures else group.temperature
    if len(set(temperatures)) > 1:
        group.overrides = [group.override_of(i) | {"temperature": temperatures[i]} for i in indices]


def _sequence(group: ScoredDataGroup, index: int) -> tuple[list[int], list[int], list[float] | None]:
    logprobs = group.inference_logprobs[index] if group.inference_logprobs else None
    return group.tokens[index], group.masks[index], logprobs


def _candidates(runs: list[list[Match]]) -> list[float]:
    """Return the temperatures that account for the whole sequence, once for each call of its last run."""
    possible = set.intersection(*map(_covering_temperatures, runs))
    # A greedy call may well write the same text as a sampled one.
    possible = {value for value in possible if value >= MIN_TEMPERATURE} or possible
    return [match.call.temperature for match in runs[-1] if match.call.temperature in possible]


def _covering_temperatures(matches: list[Match]) -> set[float]:
    """Return each temperature whose calls, by themselves, match as much of a run as all the calls do."""
    covered: dict[float, set[int]] = defaultdict(set)
    for call, part in matches:
        covered[call.temperature].update(part)
    total = len(set().union(*covered.values()))
    return {temperature for temperature, positions in covered.items() if len(positions) == total}


def _share_among_twins(group: ScoredDataGroup, matched: list[int], candidates: list[list[float]]) -> None:
    """Give one call each to equal sequences that as many calls sampled. Their order makes no difference."""
    twins = defaultdict(list)
    for index in matched:
        twins[tuple(group.tokens[index]), tuple(group.masks[index]), group.scores[index]].append(index)
    for indices in twins.values():
        if len(indices) == len(possible := candidates[indices[0]]):
            for index, temperature in zip(indices, possible, strict=True):
                candidates[index] = [temperature]


def _warn_of_mismatch(runs: list[list[Match]], temperature: float) -> None:
    """Warn if a sequence is trained under another distribution than the one that it was sampled from."""
    for matches in runs:
        calls = [match.call for match in matches if match.call.temperature == temperature]
        if temperature not in _covering_temperatures(matches):
            warn_once(
                "a sequence is trained at the temperature that its hook states, but was not sampled at it"
            )
        elif all(call.skewed_by for call in calls):
            names = " and ".join(calls[0].skewed_by)
            warn_once(f"the trainer cannot see how {names} skewed a trained completion. Leave that out")


def _problem(runs: list[list[Match]], possible: list[float]) -> str | None:
    """Return why a sequence has no temperature to be trained at, with the fix, or `None` if it has one."""
    if not possible:
        mixed = _listed(match.call.temperature for matches in runs for match in matches)
        return f"it mixes the temperatures {mixed}. Sample all its trained tokens at one temperature"
    if min(possible) < MIN_TEMPERATURE:
        return (
            f"it was sampled greedily, at temperature {_listed(possible)}. "
            f"Sample it at {MIN_TEMPERATURE} or more"
        )
    if len(set(possible)) > 1:
        return (
            f"it could have been sampled at any of the temperatures {_listed(possible)}. "
            "Use one temperature, or use managed_server and return its inference_logprobs"
        )
    return None


def _listed(temperatures: Iterable[float]) -> str:
    return ", ".join(f"{value:g}" for value in sorted(set(temperatures)))
