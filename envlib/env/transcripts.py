"""`Transcripts`: collects the episodes of one evaluation as text of a bounded size, for people to read."""

from collections.abc import Mapping, Sequence
from typing import Any

from envlib.policy.literals import as_json
from envlib.policy.messages import calls_of, reasoning_of, text_of
from envlib.runtime.errors import DistaffError
from envlib.runtime.unicode_text import map_texts, well_formed
from envlib.types.episode import Episode, Message, RecordedTrace
from envlib.types.plain import plain_json, plain_metrics

MAX_TASKS, MAX_SAMPLES, MAX_MESSAGES = 256, 4, 40
MAX_CHARACTERS = 4_000_000
"""The most text of one evaluation. Its episodes get equal shares."""
SHORTEST_CLIP = 48
"""No text is shortened below this length, which leaves room for the note of what was left out."""


class Transcripts:
    """Keeps the first samples of the first tasks, so that every evaluation of a run keeps the same ones."""

    def __init__(self) -> None:
        self.tasks: list[Any] = []
        """The tasks whose episodes are kept."""
        self.sampled = 0
        """The number of episodes of the evaluation, whether they are kept or not."""
        self._entries: dict[tuple[int, int], dict[str, Any]] = {}
        self._share = MAX_CHARACTERS

    def begin(self, tasks: Sequence[Any], samples: int) -> None:
        """Prepare for an evaluation that samples each of these tasks `samples` times."""
        self.tasks = [tasks[place] for place in range(min(len(tasks), MAX_TASKS))]
        self.sampled = len(tasks) * samples
        self._share = MAX_CHARACTERS // max(1, len(self.tasks) * min(samples, MAX_SAMPLES))

    def add_chats(self, place: int, sample: int, traces: Mapping[str, Sequence[RecordedTrace]]) -> None:
        """Keep the chat of each player's last call. It is shortened now, since it may be a whole book."""
        if place < MAX_TASKS and sample < MAX_SAMPLES:
            chats = {player: _readable(recorded[-1].messages) for player, recorded in traces.items()}
            clipped = _clipped(list(chats.values()), self._share * 3 // 4)
            self._entries[place, sample] = {
                "chats": dict(zip(plain_json(list(chats)), clipped, strict=True)),
                "truncated": any(recorded[-1].truncated for recorded in traces.values()),
            }

    def add_result(self, place: int, sample: int, task_id: Any, episode: Episode) -> None:
        """Keep an episode's reward or error, which `score_group` may give well after its last call."""
        if place >= MAX_TASKS or sample >= MAX_SAMPLES:
            return
        entry = {"id": plain_json(task_id), "place": place, "sample": sample}
        if episode.error is None:
            entry |= {"reward": episode.total_reward(), "metrics": plain_metrics(episode.metrics)}
            entry |= {"turn_rewards": episode.turn_rewards} if episode.turn_rewards else {}
        values = {"output": episode.output, "answer": episode.answer, "error": episode.error}
        texts = {name: text_of({"content": value}) for name, value in values.items() if value is not None}
        entry |= _clipped(texts, self._share // 4)
        self._entries[place, sample] = entry | self._entries.get((place, sample), {})

    def entries(self) -> list[dict[str, Any]]:
        """Return the finished episodes, in the order of their tasks."""
        return [entry for _, entry in sorted(self._entries.items()) if "place" in entry]


def plain_message(message: Message) -> Message:
    """Return a message with only its role, text, reasoning and calls, all of which are then texts."""
    try:
        content, functions = text_of(message), [call["function"] for call in calls_of(message)]
    except (DistaffError, LookupError, TypeError, RecursionError):  # a malformed message is shown as it is
        content, functions = as_json(message), []
    calls = [{"name": str(call["name"]), "arguments": as_json(call["arguments"])} for call in functions]
    optional = {"reasoning": reasoning_of(message), "tool_calls": calls}
    plain = {"role": str(message.get("role", "")), "content": content}
    return well_formed(plain | {name: value for name, value in optional.items() if value})


def _readable(chat: Sequence[Any]) -> list[Message]:
    if (excess := len(chat) - MAX_MESSAGES) > 0:
        gap = {"role": "", "content": f"[… {excess + 1:,} messages left out …]"}
        chat = [*chat[:2], gap, *chat[excess + 3 :]]
    return [plain_message(message if isinstance(message, dict) else {"content": message}) for message in chat]


def _clipped(value: Any, budget: int) -> Any:
    """Cut the middle out of the longest texts in a value, until all its texts together fit the budget."""
    lengths: list[int] = []

    def measure(text: str) -> str:
        lengths.append(len(text))
        return text

    map_texts(measure, value)
    for index, length in enumerate(sorted(lengths)):
        if length > (limit := budget // (len(lengths) - index)):
            break
        budget -= length
    else:
        return value
    limit = max(limit, SHORTEST_CLIP)

    def clip(text: str) -> str:
        if len(text) <= limit:
            return text
        half = (limit - 40) // 2
        return f"{text[:half]}[… {len(text) - 2 * half:,} characters left out …]{text[-half:]}"

    return map_texts(clip, value)
