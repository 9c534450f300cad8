"""`ScriptedPolicy`: a policy with fixed completions, for testing an environment without a model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from envlib.config import BaseEnvConfig
from envlib.policy.policy import Policy
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import encode
from envlib.runtime.unicode_text import well_formed
from envlib.types.episode import Completion, Message


class ScriptedPolicy(Policy):
    """A `Policy` that returns the completions that it is given, for testing `rollout` without a model.

        policy = ScriptedPolicy(["Let me think.", "The answer is 4."])
        episode = await env.rollout(task, policy)
        assert episode.reward == 1 and len(policy.prompts) == 2

    Stop strings, reasoning and tool calls are handled as they are in a real completion, and `max_tokens` is
    not applied. Without a tokenizer, calls are read in every known syntax, and each byte counts as one token.

    Args:
        replies: The text of each completion in order; or one text for every call; or a function that takes a
            call's messages and returns the text.
        training: The value of `policy.training`. Pass false to test the reward that evaluation gives.
        tokenizer: A model's tokenizer. Prompts then go through its chat template, calls are read in its
            syntax, and `traces` shows the training sequences that the model would have.
        chat_template_kwargs: The options of that template, as in `env.chat_template_kwargs`.
    """

    def __init__(
        self,
        replies: str | Iterable[str] | Callable[[list[Message]], str],
        *,
        training: bool = True,
        tokenizer: Any = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        config = BaseEnvConfig(chat_template_kwargs=chat_template_kwargs or {})
        super().__init__(None, tokenizer, config, training=training, seed="")  # type: ignore[arg-type]
        self.prompts: list[list[Message]] = []
        """The messages of each call so far."""
        self._script = replies if isinstance(replies, str) or callable(replies) else iter(replies)

    async def _sample(
        self, ids: list[int], as_text: dict[str, Any], max_tokens: int | None, stop: str | Sequence[str]
    ) -> Completion:
        chat = as_text.get("messages") or [{"role": "user", "content": as_text["prompt"]}]
        self.prompts.append(chat)
        if callable(self._script):
            text: str | None = self._script(chat)
        else:
            text = self._script if isinstance(self._script, str) else next(self._script, None)
        if text is None:
            raise DistaffError(f"the script has {len(self.prompts) - 1} completions, but more were requested")
        text, ending = well_formed(text), ""
        for stop_string in well_formed([stop] if isinstance(stop, str) else stop):
            text, found, _ = text.partition(stop_string)
            ending = found or ending
        if self._tokenizer is None:
            ids = list(well_formed("\n".join(str(message.get("content")) for message in chat)).encode())
        tokens = list(text.encode()) if self._tokenizer is None else encode(self._tokenizer, text + ending)
        return Completion(
            text=text,
            prompt_ids=ids,
            token_ids=tokens,
            logprobs=[0.0] * len(tokens),
            versions=[0] * len(tokens),
            finish_reason="stop",
            stop_string=ending or None,
        )
