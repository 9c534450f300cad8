"""Decodes a group for the page: its episodes, their turns, and exactly which tokens were trained on."""

import difflib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from envlib.types.episode import NO_LOSS
from envlib.types.group import ScoredDataGroup
from server.viewer.chats import messages_of, shown_chat

Json = dict[str, Any]

LONGEST_DIFF = 4000
"""The most words that are diffed, because diffing takes quadratic time."""


class GroupDecoder:
    """Turns groups into the page's JSON. Without a tokenizer, each token is shown as its id."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def outline(self, group: ScoredDataGroup) -> Json:
        """Summarize each episode by its last completion. The rest can be megabytes, so it loads on demand."""
        episodes = [self._summary(group, number, reward) for number, reward in group.rewards().items()]
        first_sample = _tokens_and_labels(group, 0) if group.tokens else iter(())
        opening = itertools.takewhile(lambda pair: pair[1] == NO_LOSS, first_sample)
        prompt = self._decode([token for token, _ in opening])
        summary = group.model_dump(include={"env", "key", "errors", "metrics", "player"})
        return summary | {"prompt": prompt, "episodes": episodes}

    def turns(self, group: ScoredDataGroup, episode: int) -> list[Json]:
        """Return each sequence's tokens, chat and turn rewards, and its completion's diff from the last."""
        turns: list[Json] = []
        before: str | None = None
        for sample in _samples(group, episode):
            completion = "".join(self._completions(group, sample))
            changes = None if before is None else _changes(before, completion)
            turn = {"tokens": self._tokens(group, sample), "changes": changes}
            rewards = group.turns[sample] if group.turns else []
            turns.append(turn | {"messages": shown_chat(_chat(group, sample)), "rewards": rewards})
            before = completion
        return turns

    def _summary(self, group: ScoredDataGroup, episode: int, reward: float) -> Json:
        samples = _samples(group, episode)
        reply = "".join(self._completions(group, samples[-1])[-1:])
        # Decoding drops special tokens, which may mark the reasoning, so the stored message is preferred.
        stored = [one for one in _chat(group, samples[-1])[-1:] if one.get("role") == "assistant"]
        turns = [turn for sample in samples for turn in group.turns[sample]] if group.turns else []
        return {
            "number": episode,
            "reward": reward,
            "turns": len(samples),
            "tokens": sum(label != NO_LOSS for sample in samples for label in group.masks[sample]),
            "truncated": episode in group.truncated_episodes(),
            "reply": reply,
            "message": shown_chat(stored or [{"role": "assistant", "content": reply}])[0],
            "parts": group.parts[samples[0]] if group.parts else {},
            "turn_rewards": [turn_reward for _, turn_reward in turns],
        }

    def _tokens(self, group: ScoredDataGroup, sample: int) -> list[Json]:
        """Return one entry for each trained token, and one for each run of untrained tokens."""
        entries: list[Json] = []
        tokens, mask = group.tokens[sample], group.masks[sample]
        for trained, run in itertools.groupby(range(len(tokens)), lambda index: mask[index] != NO_LOSS):
            indices = list(run)
            ids = [tokens[index] for index in indices]
            if not trained:
                entries.append({"text": self._decode(ids)})
                continue
            for index, text in zip(indices, self._token_texts(ids), strict=True):
                logprob, version = (
                    field[sample][index] if field else None
                    for field in (group.inference_logprobs, group.versions)
                )
                entries.append({"text": text, "id": tokens[index], "logprob": logprob, "version": version})
        return entries

    def _completions(self, group: ScoredDataGroup, sample: int) -> list[str]:
        runs = itertools.groupby(_tokens_and_labels(group, sample), lambda pair: pair[1] != NO_LOSS)
        return [self._decode([token for token, _ in run], special=False) for trained, run in runs if trained]

    def _token_texts(self, ids: list[int]) -> list[str]:
        """Decode each token. A character that spans several tokens goes with the last of them."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return [self._decode([token]) for token in ids]
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer.backend_tokenizer, token) or "" for token in ids]

    def _decode(self, ids: list[int], special: bool = True) -> str:
        if self._tokenizer is None:
            return "".join(f"{token} " for token in ids)
        return self._tokenizer.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )


def _samples(group: ScoredDataGroup, episode: int) -> list[int]:
    return [sample for sample, owner in enumerate(group.episode_indices()) if owner == episode]


def _chat(group: ScoredDataGroup, sample: int) -> list[Json]:
    """Return a sequence's chat. If some sequences have none, it is unknown to which the chats belong."""
    chats = group.messages or []
    return messages_of(chats[sample]) if len(chats) == len(group.scores) else []


def _tokens_and_labels(group: ScoredDataGroup, sample: int) -> Iterator[tuple[int, int]]:
    return zip(group.tokens[sample], group.masks[sample], strict=True)


def _changes(before: str, after: str) -> list[tuple[str, str]]:
    """Diff two texts into runs of words that are `kept`, `gone` or `new`."""
    old, new = (re.findall(r"\S+\s*|\s+", text) for text in (before, after))
    if max(len(old), len(new)) > LONGEST_DIFF:
        return [("gone", before), ("new", after)]
    runs = []
    matcher = difflib.SequenceMatcher(None, [word.strip() for word in old], [word.strip() for word in new])
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            runs.append(("gone", "".join(old[start:end])))
        runs.append(("kept" if kind == "equal" else "new", "".join(new[new_start:new_end])))
    return [pair for pair in runs if pair[1]]
