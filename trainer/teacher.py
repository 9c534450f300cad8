"""The teacher of on-policy distillation: checking its vocabulary, and querying one that is served."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from envlib.clients.completions import parse_prompt_logprobs, prompt_logprobs_request
from envlib.clients.http import Service
from envlib.clients.served_model import find_model
from envlib.config import RunConfig, TeacherConfig
from envlib.runtime.errors import DistaffError, Unreachable
from envlib.runtime.pretrained import load_tokenizer, model_folder
from envlib.types.episode import NO_LOSS
from envlib.types.serialization import SerializedGroup
from trainer.signals import waiting

TEACHER_LOGPROBS = "teacher_logprobs"
"""The name of the per-token array that `ServedTeacher.score` adds to a group. It is never stored."""
CONCURRENT_REQUESTS = 32
RESPONSE_SECONDS = 1200
TOP_TOKENS = 20
"""The most alternatives that vLLM returns for a position by default."""


class Teacher(NamedTuple):
    """What a `Learner` needs for distillation. Without a `model`, the groups bring the teacher's values."""

    config: TeacherConfig
    model: Any = None


def connect_teacher(config: RunConfig) -> "ServedTeacher | None":
    """Refuse a teacher that cannot score the policy's tokens. Return its client, if it is served."""
    teacher = config.teacher
    if not teacher.enabled:
        return None
    served = ServedTeacher(teacher, config.wait_timeout) if teacher.base_url else None
    if served:
        tokenizer = served.model.tokenizer(teacher.tokenizer, "teacher.tokenizer")
    else:
        tokenizer = load_tokenizer(str(model_folder(str(teacher.model))))
    theirs, ours = tokenizer.get_vocab(), load_tokenizer(config.required_model()).get_vocab()
    if different := sorted((number, token) for token, number in ours.items() if theirs.get(token) != number):
        number, token = different[0]
        raise DistaffError(
            f"the teacher '{teacher.model or teacher.base_url}' has another vocabulary than the policy: "
            f"{len(different):,} of {len(ours):,} tokens differ, such as {token!r} (id {number}). The "
            "teacher scores the policy's token ids, so choose one with the same tokenizer"
        )
    return served


class ServedTeacher:
    """Scores the policy's tokens on a server whose `/v1/completions` echoes a prompt's log-probabilities."""

    def __init__(self, config: TeacherConfig, wait_timeout: float) -> None:
        url, command = f"{config.base_url}/v1", "distaff infer --model TEACHER"
        self._service = Service("the teacher", url, command, wait_timeout, RESPONSE_SECONDS, config.api_key)
        try:
            listing = self._service.call("/models").json()
        except ValueError:
            listing = None
        self.model = find_model(listing, config.model, self._service.url, "teacher.model")
        self._runner = asyncio.Runner()  # one event loop, to which the open connections belong
        self._runner.run(self._logprobs([1, 2], 1.0))  # refuses a server that does not echo

    def score(self, groups: Sequence[SerializedGroup]) -> list[SerializedGroup]:
        """Return the groups, with the teacher's log-probability of each token as `TEACHER_LOGPROBS`."""
        with waiting():
            return self._runner.run(self._score(groups))

    async def _score(self, groups: Sequence[SerializedGroup]) -> list[SerializedGroup]:
        slots = asyncio.Semaphore(CONCURRENT_REQUESTS)

        async def sample(group: SerializedGroup, index: int) -> NDArray[np.float32]:
            end = np.flatnonzero(group.arrays["masks"][index] != NO_LOSS)[-1] + 1
            async with slots:
                tokens = group.arrays["tokens"][index][:end].tolist()
                return await self._logprobs(tokens, group.metadata.temperature_of(index))

        async def scored(group: SerializedGroup) -> SerializedGroup:
            rows = await asyncio.gather(*(sample(group, n) for n in range(len(group.arrays["tokens"]))))
            return SerializedGroup(group.metadata, {**group.arrays, TEACHER_LOGPROBS: rows})

        try:
            return await asyncio.gather(*map(scored, groups))
        except DistaffError as error:  # the steps so far are valid, and `Unreachable` has them saved
            raise Unreachable(str(error)) from None

    async def _logprobs(self, tokens: list[int], temperature: float) -> NDArray[np.float32]:
        """Return each token's log-probability at a temperature. The first token's entry is 0.

        Other servers than the embedded one report values at temperature 1 only, which are renormalized over
        the likeliest tokens. That errs by a constant at each position, which is a baseline, and so leaves
        the expected gradient as it is.
        """
        exact = temperature == 1 or self.model.owner == "distaff"
        top = 0 if exact else TOP_TOKENS
        request = prompt_logprobs_request([tokens], top) | {"model": self.model.name}
        request |= {"echo_temperature": temperature} if exact and temperature != 1 else {}
        response = await self._service.acall("/completions", request)
        try:
            positions = parse_prompt_logprobs(response.json(), [tokens], top)[0][1:]
            values = np.array(
                [position[token] for position, token in zip(positions, tokens[1:], strict=True)]
            )
        except (LookupError, TypeError, ValueError):
            raise DistaffError(
                f"the teacher at {self._service.url} does not echo a prompt's log-probabilities. Serve it "
                "with vLLM or `distaff infer`, or set teacher.model alone"
            ) from None
        if not exact:
            likeliest = (np.sort([*position.values()])[-top:] / temperature for position in positions)
            values = values / temperature - [np.logaddexp.reduce(row) for row in likeliest]
        if not np.isfinite(values).all():
            raise DistaffError(f"the teacher at {self._service.url} returned NaN or infinite values")
        return np.pad(values, (1, 0)).astype(np.float32)
