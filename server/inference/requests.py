"""The request bodies of the sampling routes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from envlib.runtime.unicode_text import well_formed
from server.inference.adapters import Adapter
from server.inference.sequence import SamplingParams

MAX_CHOICES = 1024

# Unknown fields are ignored, as in vLLM. These fields would change the result, so each is accepted only with
# its neutral value.
_UNSUPPORTED: dict[str, Any] = {
    "frequency_penalty": 0,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "presence_penalty": 0,
    "prompt_logprobs": None,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "structured_outputs": None,
    "suffix": "",
    "tools": [],
}

StopString = Annotated[str, Field(min_length=1)]


class SamplingRequest(BaseModel):
    """The fields that all sampling routes share."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=1000)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = None
    seed_offset: int = Field(0, ge=0)
    stop: StopString | list[StopString] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_interval: int | None = Field(None, ge=1)
    stream_options: dict[str, Any] = {}
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    routed_experts_prompt_start: int = Field(0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _check_supported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        fields = {name: value for name, value in body.items() if value is not None}
        for name, neutral in _UNSUPPORTED.items():
            if fields.get(name, neutral) != neutral:
                raise ValueError(f"the embedded server does not support '{name}'")
        # A prompt may be a long list of ids, so its text is mended only when it is tokenized.
        return {name: value if name == "prompt" else well_formed(value) for name, value in fields.items()}

    @model_validator(mode="after")
    def _check_greedy(self) -> Self:
        if self.n > 1 and self.temperature == 0:
            raise ValueError("n must be 1 at temperature 0, where every completion is the same")
        return self

    def alternatives(self) -> int | None:
        """Return how many top tokens to list beside each sampled one, or `None` for no log-probabilities."""
        raise NotImplementedError

    def sampling(self, max_tokens: int, end_ids: frozenset[int], adapter: Adapter | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            top_logprobs=self.alternatives() or 0,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            stop_ids=frozenset(self.stop_token_ids),
            end_ids=frozenset() if self.ignore_eos else end_ids,
            adapter=adapter,
            skip_special_tokens=self.skip_special_tokens,
        )


class CompletionRequest(SamplingRequest):
    """The body of `/v1/completions`."""

    prompt: list[int] | str | list[list[int]] | list[str]
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    echo_temperature: float = Field(1.0, ge=1e-6, le=1000)
    logprobs: int | None = Field(None, ge=0, le=20)
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_echo(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1, unless echo is true")
        if self.echo_temperature != 1 and not self.echo:
            raise ValueError("echo_temperature needs echo")
        if self.echo and (self.stream or self.n > 1):
            raise ValueError("the embedded server does not support echo with stream, or with n above 1")
        return self

    def alternatives(self) -> int | None:
        return self.logprobs


class TokenPrompt(BaseModel):
    prompt_token_ids: list[int]


class GenerateRequest(SamplingRequest):
    """The body of `/generate`."""

    prompt: TokenPrompt | str
    max_tokens: int | None = Field(16, ge=1)
    stream: Literal[False] = False

    def alternatives(self) -> int | None:
        return 0


class TextPart(BaseModel):
    text: str


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | list[TextPart] | None = None

    def plain(self) -> dict[str, Any]:
        """Return the message as a chat template takes it, with its content as one string."""
        content = self.content
        text = "\n".join(part.text for part in content) if isinstance(content, list) else content
        return self.model_dump(exclude_none=True) | {"content": text or ""}


class ChatRequest(SamplingRequest):
    """The body of `/v1/chat/completions`."""

    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    echo: Literal[False] = False

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
