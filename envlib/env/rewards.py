"""From finished episodes to groups: weighted reward parts, shaping, and one group for each player."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from envlib.config import BaseEnvConfig, Shaping
from envlib.policy.policy import Policy
from envlib.runtime.errors import DistaffError
from envlib.types.episode import Episode, RecordedTrace
from envlib.types.plain import plain_metrics, plain_text
from envlib.types.serialization import SerializedGroup

PART_PREFIX = "reward/"
"""Begins the name of each metric that logs a part of the reward, or the reward of a player."""


class Played(NamedTuple):
    """An episode with the training sequences of each player. The policy itself is the player `""`."""

    episode: Episode
    traces: dict[str, list[RecordedTrace]]


def shaping_of(config: BaseEnvConfig) -> Shaping:
    """Return `env.shaping`, or the defaults if an environment's config has a key of its own by that name."""
    return config.shaping if isinstance(config.shaping, Shaping) else Shaping()


def with_weighted_parts(episode: Episode, weights: Mapping[str, float]) -> Episode:
    """Give an episode the weighted sum of its reward's parts, and log each part and each player's reward."""
    if episode.error is not None or not (episode.parts or episode.rewards or weights):
        return episode
    if missing := sorted(weights.keys() - episode.parts.keys()):
        raise DistaffError(
            f"env.shaping.weights names '{missing[0]}', but the episode's parts are {sorted(episode.parts)}"
        )
    logged = {PART_PREFIX + name: value for name, value in (episode.parts | episode.rewards).items()}
    if not episode.parts:
        return replace(episode, metrics=episode.metrics | logged)
    reward = sum(weights.get(name, 1.0) * value for name, value in episode.parts.items())
    return replace(episode, reward=reward, parts={}, metrics=episode.metrics | logged)


def check_players(episode: Episode, traces: Mapping[str, Sequence[RecordedTrace]]) -> None:
    """Raise a `DistaffError` if a player has made calls that no reward applies to."""
    if episode.rewards and (unrewarded := sorted(traces.keys() - episode.rewards.keys())):
        caller = f"the player '{unrewarded[0]}'" if unrewarded[0] else "the policy itself"
        raise DistaffError(
            f"{caller} made calls, but has no entry in the episode's rewards. Give it a reward under a "
            "name from `policy.agent`, or pass `train=False` to its calls"
        )


def check_turns(episode: Episode, players: Mapping[str, Policy]) -> None:
    """Raise a `DistaffError` unless the episode's turn rewards, if any, match the players' trained calls."""
    if not episode.turn_rewards:
        return
    for name in episode.turn_rewards if isinstance(episode.turn_rewards, dict) else [""]:
        caller, player = f"the player '{name}'" if name else "the policy itself", players.get(name)
        if (given := len(episode.turns_of(name))) != (calls := player.turns if player else 0):
            raise DistaffError(
                f"turn_rewards has {given} rewards for {caller}, which made {calls} trained calls. Give one "
                "for each call, and with `policy.agent` a dict of lists by name"
            )
        if player and player.has_overlapped:
            raise DistaffError(
                f"{caller} made calls at the same time, so turn_rewards cannot be matched to them"
            )


def with_scores(played: Sequence[Played], scores: Any, weights: Mapping[str, float]) -> list[Played]:
    """Give episodes what `score_group` returned: for each a number, a dict by player, or an `Episode`."""
    is_sequence = hasattr(scores, "__len__") and not isinstance(scores, str | Mapping)
    if not is_sequence or len(scores) != len(played):
        raise DistaffError(f"score_group must return {len(played)} rewards, but returned {scores!r:.60}")
    result = []
    for (episode, traces), score in zip(played, scores, strict=True):
        is_weighted = episode.reward is not None and not isinstance(score, Episode)
        if isinstance(score, Episode):
            answer = episode.answer if score.answer is None else score.answer
            kept = {"metrics": episode.metrics | score.metrics, "traces": episode.traces}
            episode = replace(score, output=episode.output, answer=answer, **kept)  # type: ignore[arg-type]
            if episode.error is not None:
                result.append(Played(episode, {}))
                continue
        elif isinstance(score, Mapping):
            episode = with_weighted_parts(replace(episode, reward=None, rewards=dict(score)), {})
        else:
            episode = replace(episode, reward=score, rewards={})
        if episode.reward is None:
            raise DistaffError(f"score_group returned {score!r:.60} as a reward. Raise an exception instead")
        check_players(episode, traces)
        result.append(Played(episode if is_weighted else with_weighted_parts(episode, weights), traces))
    return result


def groups_of(played: Sequence[Played], config: BaseEnvConfig) -> list[SerializedGroup]:
    """Return one group for each player, so that each has its own baseline. The first holds the errors."""
    shaping, groups = shaping_of(config), list[SerializedGroup]()
    players = sorted({name for _, traces in played for name in traces}) or [""]
    for player in players:
        others = {PART_PREFIX + name for name in players if name != player}
        pairs = [
            (_for_player(episode, player, traces[player], others, shaping), traces[player])
            if episode.error is None
            else (episode, [])
            for episode, traces in played
            if player in traces or (episode.error is not None and not groups)
        ]
        groups.append(SerializedGroup.from_recorded(pairs, config.temperature))
        metadata = groups[-1].metadata
        metadata.player = plain_text(player) or None
        names = {name for episode, _ in played for name in episode.rewards}
        parts = [_parts(episode, names, shaping) for episode, traces in pairs for _ in traces]
        metadata.parts = parts if any(parts) else None
        if any(episode.turn_rewards for episode, _ in pairs):
            metadata.turns = [turns for episode, traces in pairs for turns in _turns(episode, traces)]
        if shaping.mask_truncated and (truncated := metadata.truncated_episodes()):
            masked = (episode in truncated for episode in metadata.episode_indices())
            metadata.overrides = [{"set_advantage_to_zero": True} if mask else None for mask in masked]
    return groups


def _parts(episode: Episode, players: set[str], shaping: Shaping) -> dict[str, float]:
    """Return what each logged part, and the length penalty, adds to an episode's reward."""
    parts = {
        name: shaping.weights.get(name, 1.0) * value
        for key, value in episode.metrics.items()
        if str(key).startswith(PART_PREFIX) and (name := key.removeprefix(PART_PREFIX)) not in players
    }
    if shaping.length_penalty:
        parts["length_penalty"] = -episode.metrics["length_penalty"]
    return plain_metrics(parts)


def _turns(episode: Episode, traces: list[RecordedTrace]) -> list[list[tuple[int, float]]]:
    """Return the length and the reward of each turn of each sequence."""
    rewards = iter(episode.turns_of(""))
    return [[(length, next(rewards, 0.0)) for length in trace.turn_lengths()] for trace in traces]


def _for_player(
    episode: Episode, player: str, traces: list[RecordedTrace], others: set[str], shaping: Shaping
) -> Episode:
    if not (episode.rewards or episode.turn_rewards or shaping.length_penalty):
        return episode
    metrics = {name: value for name, value in episode.metrics.items() if name not in others}
    reward = episode.rewards.get(player, episode.reward or 0.0)
    if shaping.length_penalty:
        penalty = shaping.length_penalty * sum(trace.sampled_tokens() for trace in traces)
        reward, metrics["length_penalty"] = reward - penalty, penalty
    return Episode(reward=reward, metrics=metrics, turn_rewards=episode.turns_of(player))
