"""The client for OpenAI-compatible servers. Token ids go in and come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from envlib.config import APIServerConfig
from envlib.episode import Completion
from envlib.errors import DistaffError, PromptTooLong, Unreachable
from envlib.tickets import current_ticket
from envlib.transport import inference_server

if TYPE_CHECKING:
    import openai


@dataclass(frozen=True)
class ServedModel:
    name: str
    source: str
    """Where the model, and so its tokenizer, came from."""
    context: int | None


class InferenceClient:
    """An environment's `self.server`."""

    def __init__(self, config: APIServerConfig, temperature: float) -> None:
        self._config, self._temperature = config, temperature
        self._key = config.api_key.get_secret_value() if config.api_key else None
        url = config.base_url.rstrip("/")
        self.service = inference_server(
            url if url.endswith("/v1") or url.count("/") > 2 else f"{url}/v1", 600, config.timeout, self._key
        )

    @cached_property
    def model(self) -> ServedModel:
        """Blocks on first use, until the server answers."""
        try:
            cards = {card["id"]: card for card in self.service.call("/models").json()["data"]}
            name = self._config.model_name or list(cards)[0]  # noqa: RUF015
        except (ValueError, LookupError, TypeError):
            raise DistaffError(f"{self.service.url} lists no models. Is it an OpenAI-style server?") from None
        if name not in cards:
            raise DistaffError(
                f"{self.service.url} does not serve '{name}'. Set openai.model_name to: {', '.join(cards)}"
            )
        return ServedModel(name, cards[name].get("root") or name, cards[name].get("max_model_len"))

    async def generate(
        self,
        prompt_ids: list[int],
        *,
        max_tokens: int,
        temperature: float,
        seed: int,
        stop: Sequence[str] = (),
        stop_ids: Sequence[int] = (),
        version: int | None = None,
    ) -> Completion:
        """Sample one reply. `version` is what the trainer had published when the task began, if any."""
        if (context := self.model.context) is not None:
            if len(prompt_ids) >= context:
                raise PromptTooLong(
                    f"a prompt of {len(prompt_ids):,} tokens does not fit the context of {context:,}. "
                    "Shorten it, or raise inference.max_model_len"
                )
            max_tokens = min(max_tokens, context - len(prompt_ids))
        request = {
            "model": self.model.name,
            "prompt": prompt_ids,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
            "stop": list(stop),
            "stop_token_ids": list(stop_ids),
            # Left out, these would come from the model's own defaults, which the trainer cannot see.
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        choice = (await self.service.acall("/completions", request)).json()["choices"][0]
        if choice.get("token_ids") is None or not choice.get("logprobs"):
            raise Unreachable(
                f"{self.service.url} returns no token ids and log-probabilities. Use `distaff infer` or vLLM"
            )
        if choice["finish_reason"] not in ("stop", "length"):
            raise DistaffError(f"the server cut a reply short, with the reason '{choice['finish_reason']}'")
        return Completion(
            text=choice["text"],
            prompt_ids=prompt_ids,
            token_ids=choice["token_ids"],
            logprobs=choice["logprobs"]["token_logprobs"],
            versions=self._versions(choice, version),
            finish_reason=choice["finish_reason"],
        )

    def _versions(self, choice: dict[str, Any], published: int | None) -> list[int]:
        # Where the server does not say, the version at the task's start is a safe lower bound.
        versions = [published or 0] * len(choice["token_ids"])
        for span in choice.get("weight_versions") or []:
            if str(span["version"]).isdecimal():
                versions[span["start"] : span["end"]] = [int(span["version"])] * (span["end"] - span["start"])
            elif published is not None:
                raise Unreachable(
                    f"{self.service.url} does not hold the trainer's weights: it was restarted, or is "
                    "another server. Restart the trainer, which sends them again, and then this command"
                )
        return versions

    async def chat_completion(self, *, split: str = "train", **request: Any) -> Any:
        """`openai`'s `chat.completions.create`, for Atropos's hooks. The call is not recorded."""
        return await self._openai.chat.completions.create(**self._filled(request, split))

    async def completion(self, *, split: str = "train", **request: Any) -> Any:
        """`openai`'s `completions.create`, for Atropos's hooks. The call is not recorded."""
        return await self._openai.completions.create(**self._filled(request, split))

    def _filled(self, request: dict[str, Any], split: str) -> dict[str, Any]:
        training = split == "train"
        request.setdefault("model", self.model.name)
        request.setdefault("temperature", self._temperature if training else 0.0)
        if training and request["temperature"]:
            if request.get("top_p") not in (None, 1):
                raise DistaffError("top_p skews sampling in a way that the trainer cannot see. Leave it out")
            current_ticket.get().temperatures.append(request["temperature"])
        return request

    @cached_property
    def _openai(self) -> "openai.AsyncOpenAI":
        import openai

        return openai.AsyncOpenAI(
            base_url=self.service.url, api_key=self._key or "none", timeout=self._config.timeout
        )
