"""MemAgent's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from environments.memagent_tasks.needles import SENTENCES_PER_CHUNK, Kind
from envlib import AnyCase, BaseEnvConfig


class MemAgentConfig(BaseEnvConfig):
    """The settings of the `memagent` environment."""

    eval_data: str | None = Field(None, description="Held-out questions. Default: a share of `data`.")
    held_out: float = Field(0.2, ge=0, le=1, description="Share of `data` held out if no `eval_data`.")
    chunk_tokens: int = Field(512, ge=1, description="Tokens in each chunk of a document.")
    paragraphs: int | None = Field(
        None,
        ge=1,
        description="Rebuild each document of raw HotpotQA with this many paragraphs, of which all but the "
        "supporting ones are drawn at random. Each paragraph is then a chunk.",
    )
    short_prompts: bool = Field(
        False,
        description="Use short prompts for a small model, with the question after the chunk. They do not "
        "ask for a box.",
    )
    max_chunks: int = Field(
        64, ge=1, description="Most chunks read in training. The metric `cut` is the share truncated."
    )
    memory_tokens: int | None = Field(
        None, ge=1, description="Default: 128, or 10 for each needle asked for."
    )
    answer_tokens: int | None = Field(None, ge=1, description="Default: 64, or 6 for each needle asked for.")
    answer_prefill: str | None = Field(
        None, description="Text that starts the answer. Default: `The answer is` for needles, else none."
    )
    memory_first: bool = Field(
        False, description="Put the memory before the chunk, as published. Shared prefixes are then short."
    )
    train_reward: Annotated[Literal["strict", "f1"], AnyCase] = Field(
        "strict", description="`f1` gives partial credit, in training only."
    )
    whole_context: bool = Field(
        False, description="The baseline: one call, with as much of the document as the context holds."
    )
    needle_kind: Annotated[Kind, AnyCase] = Field(
        "single", description="`single`, `multikey`, `multivalue` or `multiquery`."
    )
    needle_count: int = Field(3, ge=2, le=12, description="Needles in a task of the last three kinds.")
    needle_chunks: int = Field(2, ge=1, le=10_000, description="Chunks in a generated task.")
    blank_memory: bool = Field(False, description="Throw the memory away, to show that a task needs it.")

    @model_validator(mode="after")
    def _needles_fit(self) -> Self:
        if self.needle_kind != "single" and self.needle_count > SENTENCES_PER_CHUNK * self.needle_chunks:
            raise ValueError(f"a chunk holds {SENTENCES_PER_CHUNK} needles at most. Raise env.needle_chunks")
        return self

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> Self:
        if self.needles and (self.paragraphs or self.short_prompts):
            raise ValueError("env.paragraphs and env.short_prompts need env.data or env.eval_data")
        if self.paragraphs and self.chunk_tokens != type(self).model_fields["chunk_tokens"].default:
            raise ValueError("env.chunk_tokens has no effect with env.paragraphs, as a chunk is a paragraph")
        return self

    @property
    def needles(self) -> bool:
        """Whether the tasks are generated needles, which is the case when no data is given."""
        return not (self.data or self.eval_data)

    @property
    def budgets(self) -> tuple[int, int]:
        """The token limits of the memory and of the answer."""
        needles_asked = self.needle_count if self.needle_kind in ("multivalue", "multiquery") else 1
        memory, answer = (10 * needles_asked, 6 * needles_asked) if self.needles else (128, 64)
        return self.memory_tokens or memory, self.answer_tokens or answer

    @property
    def prefill(self) -> str:
        default = "The answer is" if self.needles else ""
        return default if self.answer_prefill is None else self.answer_prefill
