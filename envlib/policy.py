"""`Policy`: the model as one episode sees it."""

import random
from collections.abc import Sequence
from typing import Any

from envlib.client import InferenceClient
from envlib.config import BaseEnvConfig
from envlib.episode import Completion, Message, Trace, merge_calls
from envlib.pretrained import encode, render_chat


class Policy:
    """Samples replies, and records the exact tokens of each call for training. `BaseEnv` builds it."""

    def __init__(
        self,
        client: InferenceClient,
        tokenizer: Any,
        config: BaseEnvConfig,
        *,
        training: bool,
        seed: str,
        version: int | None = None,
    ) -> None:
        self.training = training
        """False in evaluation, where sampling is greedy and a reward should be unshaped."""
        self._client, self._tokenizer, self._config, self._version = client, tokenizer, config, version
        self._seeds = random.Random(seed)
        self._calls: list[tuple[list[Message], Completion]] = []

    async def chat(
        self,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        prefill: str = "",
    ) -> Completion:
        """Reply to a chat, or to one user message.

        `prefill` opens the reply on the model's behalf. It is not trained, and not in the returned text.
        """
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        prompt = render_chat(self._tokenizer, chat, **self._config.chat_template_kwargs) + prefill
        reply = await self._sample(encode(self._tokenizer, prompt), max_tokens, stop)
        self._record([*chat, {"role": "assistant", "content": prefill + reply.text}], reply)
        return reply

    async def complete(
        self, prompt: str | Sequence[int], *, max_tokens: int | None = None, stop: str | Sequence[str] = ()
    ) -> Completion:
        """Continue a plain text or a list of token ids, with no chat template."""
        ids = self._tokenizer(prompt, verbose=False)["input_ids"] if isinstance(prompt, str) else list(prompt)
        reply = await self._sample(ids, max_tokens, stop)
        given = {"role": "user", "content": self._tokenizer.decode(ids)}
        self._record([given, {"role": "assistant", "content": reply.text}], reply)
        return reply

    def traces(self) -> list[Trace]:
        """The training sequences of the calls so far. In evaluation, only that of the last."""
        return merge_calls(self._calls)

    def _record(self, messages: list[Message], reply: Completion) -> None:
        if not self.training:
            self._calls.clear()  # nothing is trained, and a document may have a million tokens
        self._calls.append((messages, reply))

    async def _sample(self, ids: list[int], max_tokens: int | None, stop: str | Sequence[str]) -> Completion:
        stops = [stop] if isinstance(stop, str) else stop
        # Servers look for a stop string in text that has no special tokens, so those go by their ids.
        added = self._tokenizer.added_tokens_decoder if stops else {}
        return await self._client.generate(
            ids,
            max_tokens=self._config.max_tokens if max_tokens is None else max_tokens,
            temperature=self._config.temperature if self.training else 0.0,
            seed=self._seeds.getrandbits(62),
            stop=stops,
            stop_ids=[number for number, token in added.items() if token.special and token.content in stops],
            version=self._version,
        )
