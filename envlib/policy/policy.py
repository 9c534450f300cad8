"""`Policy`: the model as one episode sees it."""

import copy
import math
import random
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from envlib.clients.inference import InferenceClient
from envlib.config import BaseEnvConfig
from envlib.policy.messages import refuse_media
from envlib.policy.parsing import open_reasoning, parse_reply
from envlib.policy.prompts import as_plain_text, prepare_chat
from envlib.policy.replies import ReplyHistory
from envlib.policy.template_traits import read_reply
from envlib.policy.tools import Tool, identified, tool_schemas
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import decode, encode, render_chat, usual_special_tokens
from envlib.runtime.unicode_text import well_formed
from envlib.runtime.word_cache import encode_cached
from envlib.types.episode import Completion, Message, RecordedTrace, Trace, record_call


class Policy:
    """The model that is being trained, as one episode sees it. `BaseEnv.rollout` receives one.

    The policy samples completions, and records the exact token ids and log-probabilities of every call. All
    of the episode's completions are trained with the episode's reward.

        async def rollout(self, task, policy):
            messages = [{"role": "user", "content": task["question"]}]
            draft = await policy.chat(messages)
            messages += [draft.message, {"role": "user", "content": "Check that, and answer again."}]
            final = await policy.chat(messages, max_tokens=64)
            return Episode(reward=float(task["answer"] in final.text))

    Distaff builds a policy for each episode. To test an environment without a model, use `ScriptedPolicy`.

    Args:
        client: The client of the inference servers.
        tokenizer: The model's tokenizer, or `None` to evaluate a hosted model that has no public one.
        config: The environment's settings, which give the temperature and the default `max_tokens`.
        training: Whether the episode is for training instead of evaluation.
        seed: Determines the sampling seed of each call.
        version: The latest published weight version, or `None` if there is no trainer.
        routing_key: Calls with the same key go to the same server, and so share its prefix cache.
    """

    def __init__(
        self,
        client: InferenceClient,
        tokenizer: Any,
        config: BaseEnvConfig,
        *,
        training: bool,
        seed: str,
        version: int | None = None,
        routing_key: str = "",
    ) -> None:
        self.training = training
        """False in evaluation, where sampling is greedy by default, and a reward should be unshaped."""
        self._client, self._tokenizer, self._config, self._version = client, tokenizer, config, version
        self._seeds, self._routing_key = random.Random(seed), routing_key
        self._replies = ReplyHistory(tokenizer)
        self.recorded: list[RecordedTrace] = []
        """The sequences that `traces` returns, stored as arrays."""
        self._seed = seed
        self.players: dict[str, Policy] = {"": self}
        """The episode's policies by the names that `agent` gave them. The original has the empty name."""
        self.last_text: str | None = None
        """For the original policy, the last completion of any player that is not an untrained call."""
        self.turns, self.has_overlapped, self._running = 0, False, 0
        """The number of trained calls so far, and whether any two calls have run at the same time."""

    def agent(self, name: str) -> "Policy":
        """Return the policy of one player. Its completions are trained with that player's reward.

            move = await policy.agent("white").chat(board)
            ...
            return Episode(rewards={"white": 1.0, "black": -1.0})

        Every player is the same model. Each name has its own baseline, as its episodes form their own group.
        """
        if not isinstance(name, str) or not name:
            raise ValueError(f"a player's name must be a text that is not empty, but is {name!r:.60}")
        if name not in self.players:
            player = self.players[name] = copy.copy(self)
            vars(player).update(
                recorded=[],
                turns=0,
                has_overlapped=False,
                _running=0,
                _replies=ReplyHistory(self._tokenizer),
                _seeds=random.Random(f"{self._seed}/{name}"),
            )
        return self.players[name]

    async def chat(
        self,
        messages: str | Sequence[Message],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        prefill: str = "",
        tools: Sequence[Tool] = (),
        train: bool = True,
    ) -> Completion:
        """Apply the model's chat template to the messages, and sample the assistant's completion.

        A control token that a message or a tool spells out, such as `<|im_end|>`, reaches the model as text.
        A lone surrogate becomes U+FFFD.

        Args:
            messages: A chat in OpenAI's format, or the text of a single user message.
            max_tokens: The most tokens to sample. The default is `env.max_tokens`.
            stop: One or more strings that end the completion.
            prefill: Text that starts the assistant's turn. It is not trained, and is not part of the
                completion's `text`. Control tokens in it are real ones.
            tools: OpenAI function schemas, or functions with type hints and Google-style docstrings. The
                model's calls are read in its own syntax and returned in `tool_calls`. Running them is up to
                the caller.
            train: Pass false for a call that is not trained on, such as an opponent's or a simulated user's.

        Raises:
            PromptTooLong: If the prompt leaves no room for a completion.
            DistaffError: If a message has an image, audio or a video.
        """
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        chat, prefill = well_formed(chat), well_formed(prefill)
        options, prompt, ids, offered = self._config.chat_template_kwargs, "", [], tool_schemas(tools)
        if self._tokenizer is None:
            refuse_media(chat)
        else:
            prepared, with_tools = prepare_chat(self._tokenizer, chat, offered, options, self._replies)
            prompt = render_chat(self._tokenizer, prepared, **with_tools)
            ids = encode_cached(self._tokenizer, prompt + prefill)
        plain = as_plain_text(chat, offered, self._replies) if offered else chat
        as_text: dict[str, Any] = {"messages": plain} | ({"chat_template_kwargs": options} if options else {})
        if prefill:
            as_text["messages"] = [*plain, {"role": "assistant", "content": prefill}]
            as_text |= {"continue_final_message": True, "add_generation_prompt": False}
        completion = await self._sample(ids, as_text, max_tokens, stop)
        completion = self._parse(completion, prompt, prefill, chat, offered, stop)
        if train:
            self._record(chat, prefill + completion.text, completion)
        return completion

    async def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        train: bool = True,
    ) -> Completion:
        """Sample a continuation of a prompt, without a chat template.

        Args:
            prompt: A text or a list of token ids. A text gets the tokenizer's usual special tokens, such as
                BOS, unless it begins with them. Control tokens in it are real ones. Ids that begin with the
                previous call's `prompt_ids + token_ids` continue its training sequence.
            max_tokens: The most tokens to sample. The default is `env.max_tokens`.
            stop: One or more strings that end the completion.
            train: Pass false for a call that is not trained on.

        Raises:
            PromptTooLong: If the prompt leaves no room for a completion.
        """
        if self._tokenizer is None and not isinstance(prompt, str):
            raise DistaffError("a prompt of token ids needs a tokenizer. Set env.tokenizer_name")
        if isinstance(prompt, str):
            prompt = well_formed(prompt)
            ids = [] if self._tokenizer is None else encode(self._tokenizer, prompt, add_special_tokens=True)
        else:
            ids = list(prompt)
        decoded = str(prompt) if self._tokenizer is None else self._tokenizer.decode(ids)
        text = prompt if isinstance(prompt, str) else decoded
        if self._tokenizer is not None:  # a server that takes only text adds BOS itself
            text = text.removeprefix(decode(self._tokenizer, usual_special_tokens(self._tokenizer)[0]))
        completion = await self._sample(ids, {"prompt": text}, max_tokens, stop)
        if train:
            self._record([{"role": "user", "content": decoded}], completion.text, completion)
        template = None if self._tokenizer is None else self._tokenizer.chat_template
        reply = parse_reply(completion.text, opening=open_reasoning(decoded), template=template)
        return replace(completion, reasoning=(reply.reasoning or "").strip(), answer=reply.answer.strip())

    def endpoint(self) -> AbstractAsyncContextManager[str]:
        """Serve this policy at an OpenAI-compatible base URL, so that an existing agent can be trained.

        Every call to the URL is recorded as part of this episode, and a call that fails also fails the
        episode.

            async with policy.endpoint() as url:
                answer = await run_agent(base_url=url, question=task["question"])
        """
        from envlib.policy.openai_proxy import recording_url

        return recording_url(self)

    def traces(self) -> list[Trace]:
        """Return the training sequences of the calls so far. In evaluation, only the last call is kept."""
        return [recorded.trace() for recorded in self.recorded]

    def _parse(
        self,
        completion: Completion,
        prompt: str,
        prefill: str,
        chat: list[Message],
        tools: list[dict[str, Any]],
        stop: str | Sequence[str],
    ) -> Completion:
        """Fill in the reasoning, the answer and the calls of a chat's completion, and remember it."""
        text, truncated = prefill + completion.text, completion.finish_reason == "length"
        if not truncated and completion.logprobs and math.isnan(completion.logprobs[0]):
            prompt = ""  # a service that returns only text may remove the reasoning that the prompt opened
        read = partial(read_reply, self._tokenizer, self._config.chat_template_kwargs, prompt)
        reply = read(text, tools, truncated)
        # The model wrote its stop string too, and that may be the end of a call.
        stop_string = self._stop_string(completion, stop) if tools else None
        if stop_string and len((whole := read(text + stop_string, tools)).calls) > len(reply.calls):
            reply = whole
        completion = replace(
            completion,
            content=reply.content.strip() if reply.calls else text,
            reasoning=(reply.reasoning or "").strip(),
            answer=reply.answer.strip(),
            tool_calls=identified(reply.calls, chat) if reply.calls else [],
            stop_string=stop_string,
        )
        self._replies.add(prefill, completion, reply)
        return completion

    def _stop_string(self, completion: Completion, stop: str | Sequence[str]) -> str | None:
        """Return the stop string that ended a completion. It is in the last tokens, but not in the text."""
        stops = well_formed([stop] if isinstance(stop, str) else list(stop))
        if completion.stop_string or not stops or self._tokenizer is None:
            return completion.stop_string
        longest = max(len(string.encode()) for string in stops)
        tail = decode(self._tokenizer, completion.token_ids[-longest - 1 :])
        return min((string for string in stops if string in tail), key=tail.index, default=None)

    def _record(self, prompt: list[Message], text: str, completion: Completion) -> None:
        if not self.training:
            self.recorded.clear()  # evaluation trains nothing, and a document may have a million tokens
        record_call(self.recorded, [*prompt, {"role": "assistant", "content": text}], completion)
        self.players.get("", self).last_text = text
        self.turns += 1

    async def _sample(
        self, ids: list[int], as_text: dict[str, Any], max_tokens: int | None, stop: str | Sequence[str]
    ) -> Completion:
        """Sample from the prompt `ids`. `as_text` is the same request for a server that takes only text."""
        stops = [stop] if isinstance(stop, str) else stop
        # Some servers match stop strings against text without special tokens, so those are passed as ids too.
        added = self._tokenizer.added_tokens_decoder if stops and self._tokenizer is not None else {}
        self.has_overlapped |= self._running > 0
        self._running += 1
        request = self._client.generate(
            ids,
            max_tokens=self._config.max_tokens if max_tokens is None else max_tokens,
            temperature=self._config.temperature if self.training else self._config.eval_temperature or 0.0,
            top_p=1.0 if self.training else self._config.eval_top_p or 1.0,
            seed=self._seeds.getrandbits(62),
            stop=stops,
            stop_ids=[number for number, token in added.items() if token.special and token.content in stops],
            version=self._version,
            routing_key=self._routing_key,
            tokenizer=self._tokenizer,
            as_text=as_text,
        )
        try:
            completion = await request
        finally:
            self._running -= 1
        if self.training and not completion.token_ids:
            raise DistaffError("the completion is empty. Hidden reasoning may have used up max_tokens")
        return completion
