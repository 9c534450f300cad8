"""What a rollout produces: model calls, the training sequences they form, and the episode's outcome."""

import array
import json
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envlib.types.plain import plain_json, plain_metrics, plain_reward, plain_text
from envlib.types.routed_experts import RoutedExperts, join_routed_experts

# The per-token fields have these values where the model did not sample the token. The first two values are
# the ones that Atropos uses.
NO_LOSS = -100
NO_LOGPROB = 1.0
NO_VERSION = -1

Message = dict[str, Any]
"""One chat message in OpenAI's format, with a `role` and a `content`."""


@dataclass(frozen=True)
class ToolCall:
    """A function call that the model made. Running the function is up to the environment.

        completion = await policy.chat(messages, tools=[add])
        messages.append(completion.message)
        for call in completion.tool_calls:
            messages.append(call.result(add(**call.arguments)))

    Attributes:
        id: Identifies the call within its chat.
        name: The name of the function. The model may name one that was not offered.
        arguments: The arguments as the model wrote them. They are not checked against the tool's schema,
            which only decides their types where the model's syntax writes "3" and 3 alike.
    """

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> Message:
        """Return the tool message that answers this call, with `content` converted to a string."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": str(content)}


_WHOLE_TEXT = "<the whole text>"
"""The default answer, for a completion that has not been split into parts."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The result of one call to `Policy.chat` or `Policy.complete`.

    The trainer uses the token ids, exactly as they were sampled. The text is for graders and people.

        completion = await policy.chat("Name a prime number.", max_tokens=8)
        reward = completion.finish_reason == "stop" and completion.text.strip() in ("2", "3", "5")
    """

    text: str
    """The generated text, without the prompt or any prefill."""
    prompt_ids: list[int]
    """The token ids of the prompt, after any chat template was applied."""
    token_ids: list[int]
    """The token ids that the model sampled."""
    logprobs: list[float]
    """The log-probability of each sampled token. The values are NaN if the server returns only text."""
    versions: list[int]
    """The weight version that sampled each token."""
    finish_reason: str
    """`stop`, or `length` if the completion was truncated by the token limit."""
    routes: RoutedExperts | None = field(default=None, compare=False, repr=False)
    """The routed experts of the prompt's and the completion's tokens, if the server returns them."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The tool calls in the text, if the request offered tools."""
    content: str | None = None
    """For a chat, the assistant's text, including any prefill and reasoning, and excluding the tool calls."""
    reasoning: str = ""
    """What the model wrote while it was thinking, without the tags and the whitespace around it."""
    answer: str = _WHOLE_TEXT
    """What the model said: its text with any prefill, but without its reasoning, its calls and the whitespace
    around them. It is empty if the model never finished thinking."""
    stop_string: str | None = field(default=None, compare=False, repr=False)
    """The stop string that ended the completion. It is looked for only in a chat that offers tools."""

    @property
    def message(self) -> Message:
        """The completion as an assistant message, to append to the chat for the next turn."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in self.tool_calls
        ]
        message = {"role": "assistant", "content": self.text if self.content is None else self.content}
        return message | ({"tool_calls": calls} if calls else {})

    def __post_init__(self) -> None:
        check_lengths(self.token_ids, self.logprobs, self.versions)
        if self.answer is _WHOLE_TEXT:
            object.__setattr__(self, "answer", self.text.strip())


def check_lengths(token_ids: list[int], logprobs: list[float], versions: list[int]) -> None:
    """Raise a `ValueError` unless each sampled token has a log-probability and a weight version."""
    if not len(token_ids) == len(logprobs) == len(versions):
        raise ValueError(
            f"a completion of {len(token_ids)} tokens came with {len(logprobs)} "
            f"log-probabilities and {len(versions)} weight versions"
        )


@dataclass(kw_only=True)
class Trace:
    """One training sequence: a prompt, and the completions and further prompts that extend it.

    `Policy` builds the traces of an episode. A call whose prompt begins with the tokens of the last trace
    continues that trace, and any other call starts a new one. `tokens`, `mask`, `logprobs` and `versions`
    each have one entry for each token, and are neither padded nor shifted.
    """

    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    """The token's id where the model sampled it, and -100 elsewhere."""
    logprobs: list[float] = field(default_factory=list)
    """The rollout log-probability where the model sampled the token, and 1.0 elsewhere."""
    versions: list[int] = field(default_factory=list)
    """The weight version that sampled the token, and -1 where it was not sampled."""
    messages: list[Message] = field(default_factory=list)
    """The sequence as a chat, for people to read."""
    truncated: bool = False
    """Whether the token limit truncated one of the completions."""
    routes: RoutedExperts | None = field(default=None, compare=False, repr=False)
    """The routed experts of the tokens, if the server returns them."""


class RecordedTrace:
    """A `Trace` as a policy stores it: in arrays and without filler values, which needs far less memory."""

    def __init__(self) -> None:
        self.tokens: NDArray[np.int32] = np.zeros(0, np.int32)
        self.messages: list[Message] = []
        self.truncated = False
        self.routes: RoutedExperts | None = None
        self._sampled_spans: list[slice] = []
        self._logprobs, self._versions = array.array("d"), array.array("i")

    def extend(self, messages: list[Message], call: Completion) -> bool:
        """Append a call if its prompt begins with the tokens so far, and return whether it was appended."""
        ending = self.tokens[-8:].tolist()  # rules out most other prompts before all of one is converted
        if call.prompt_ids[len(self.tokens) - len(ending) : len(self.tokens)] != ending:
            return False
        # Unlike numpy, `struct` and `array` refuse a value of the wrong type, such as a null.
        ids = call.prompt_ids + call.token_ids
        tokens = np.frombuffer(struct.pack(f"{len(ids)}i", *ids), np.int32)
        logprobs, versions = array.array("d", call.logprobs), array.array("i", call.versions)
        if not np.array_equal(tokens[: min(len(self.tokens), len(call.prompt_ids))], self.tokens):
            return False
        self._sampled_spans.append(slice(len(call.prompt_ids), len(tokens)))
        self._logprobs += logprobs
        self._versions += versions
        self.tokens, self.messages = tokens, plain_json(messages)  # a copy, as the author may edit the chat
        self.routes = join_routed_experts(self.routes, call.routes)
        self.truncated |= call.finish_reason == "length"
        return True

    def sampled_tokens(self) -> int:
        return len(self._logprobs)

    def turn_lengths(self) -> list[int]:
        """Return the number of tokens that each call sampled."""
        return [span.stop - span.start for span in self._sampled_spans]

    def lacks_logprobs(self) -> bool:
        """Whether the server returned only text, so that every log-probability is NaN."""
        return bool(np.isnan(self._logprobs).all())

    def per_token(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return the mask, the log-probabilities and the weight versions, with filler values added."""
        sampled = np.zeros(len(self.tokens), bool)
        for span in self._sampled_spans:
            sampled[span] = True
        logprobs, versions = np.full(len(sampled), NO_LOGPROB), np.full_like(self.tokens, NO_VERSION)
        logprobs[sampled], versions[sampled] = self._logprobs, self._versions
        return np.where(sampled, self.tokens, NO_LOSS), logprobs, versions

    def trace(self) -> Trace:
        mask, logprobs, versions = (values.tolist() for values in self.per_token())
        return Trace(
            tokens=self.tokens.tolist(),
            mask=mask,
            logprobs=logprobs,
            versions=versions,
            messages=self.messages,
            truncated=self.truncated,
            routes=self.routes,
        )


def record_call(traces: list[RecordedTrace], messages: list[Message], call: Completion) -> None:
    """Append a call to the last trace if its prompt extends that trace, or else start a new trace."""
    if not (traces and traces[-1].extend(messages, call)):
        trace = RecordedTrace()
        trace.extend(messages, call)
        traces.append(trace)


def merge_calls(calls: Iterable[tuple[list[Message], Completion]]) -> list[Trace]:
    """Return the training sequences that these calls form."""
    traces: list[RecordedTrace] = []
    for messages, call in calls:
        record_call(traces, messages, call)
    return [recorded.trace() for recorded in traces]


@dataclass(frozen=True, kw_only=True)
class Episode:
    """The outcome of one attempt at a task. It has a reward or an error, and never both.

    `BaseEnv.rollout` returns one. Distaff adds the traces from the policy's own record of the calls.

        Episode(reward=1.0, metrics={"turns": 3}, answer="42")
        Episode(parts={"correct": 1.0, "format": 0.2})
        Episode(rewards={"white": 1.0, "black": -1.0})
        Episode(reward=1.0, turn_rewards=[0.0, -0.1, 0.5])
        Episode(error="JudgeDown: the judge returned status 503")

    A number may be of any real type, including a NumPy array or a torch tensor with one element. `Episode()`
    leaves the reward to `BaseEnv.score_group`.

    Raises:
        ValueError: If more than one of `reward`, `parts`, `rewards` and `error` is given, or if a reward is
            not a finite number.
    """

    reward: float | None = None
    """The reward of the whole episode, which applies to every token that it sampled."""
    error: str | None = None
    """Why the episode failed, as `Cause: detail`. Errors are counted by cause, and are never trained on."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """Further numbers to log. Each is averaged over the episodes that have a value other than None or NaN."""
    output: str | None = None
    """The text that was graded, for saved predictions. The default is the last completion."""
    answer: str | None = None
    """The answer that the grader extracted from the output, for people to read."""
    traces: list[Trace] = field(default_factory=list)
    """The training sequences. `rollout` leaves this empty."""
    parts: dict[str, float] = field(default_factory=dict)
    """The named parts of the reward, which is their sum under `env.shaping.weights`. Each is also logged."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The reward of each player, by the name that it has in `Policy.agent`. `reward` is then their mean."""
    turn_rewards: list[float] | dict[str, list[float]] = field(default_factory=list)
    """A reward for each trained call, in order, or such a list for each player. They add to `reward`, but a
    call gets no credit for the rewards of earlier calls."""
    state: Any = field(default=None, compare=False, repr=False)
    """Whatever else `score_group` needs from `rollout`. It is neither copied nor stored."""

    def turns_of(self, player: str) -> list[float]:
        """Return the turn rewards of a player. The policy itself is the player `""`."""
        by_player = self.turn_rewards if isinstance(self.turn_rewards, dict) else {"": self.turn_rewards}
        return by_player.get(player, [])

    def total_reward(self) -> float:
        """Return the reward with the turn rewards added. With players, it is the mean over the players."""
        players = {*self.rewards, *self.turn_rewards} if isinstance(self.turn_rewards, dict) else {""}
        turns = math.fsum(reward for player in players for reward in self.turns_of(player))
        return (self.reward or 0.0) + turns / max(1, len(players))

    def __post_init__(self) -> None:
        if isinstance(turns := self.turn_rewards, dict):
            turns = {plain_text(name): list(map(plain_reward, values)) for name, values in turns.items()}
        object.__setattr__(
            self, "turn_rewards", turns if isinstance(turns, dict) else list(map(plain_reward, turns))
        )
        reward = None if self.reward is None else plain_reward(self.reward)
        for name in ("parts", "rewards"):
            if given := getattr(self, name):
                values = {plain_text(key): plain_reward(value) for key, value in dict(given).items()}
                combined = math.fsum(values.values()) / (len(values) if name == "rewards" else 1)
                # A copy of an episode is given the reward that the original has derived.
                if (self.parts and self.rewards) or reward not in (None, combined):
                    raise ValueError("an episode has one of reward, parts and rewards, but not several")
                reward = plain_reward(combined)
                object.__setattr__(self, name, values)
        if (reward is not None or self.turn_rewards) and self.error is not None:
            raise ValueError("an episode has a reward or an error: give exactly one")
        object.__setattr__(self, "reward", reward)
        if self.error is not None:
            object.__setattr__(self, "error", plain_text(self.error))
        metrics = plain_metrics(self.metrics)
        # A dict that needs no conversion is kept, because the author may still add to it.
        if not all(type(value) in (bool, int, float) for value in self.metrics.values()) or (
            metrics != self.metrics
        ):
            object.__setattr__(self, "metrics", metrics)
