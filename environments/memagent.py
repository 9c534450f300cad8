"""MemAgent (Yu et al., arXiv 2507.02259): answer a question about a document that is read in chunks."""

from typing import Annotated, Literal

from pydantic import Field

from environments.memory.grading import grade
from environments.memory.needles import generate_needles, grade_needle
from environments.memory.prompts import DOCUMENTS, NEEDLES
from environments.memory.questions import Question, read_questions, split_questions, without
from envlib import BaseEnv, BaseEnvConfig, Episode, Policy, Split
from envlib.config import AnyCase

TRAINING_NEEDLES = 10_000


class MemAgentConfig(BaseEnvConfig):
    eval_data: str | None = Field(None, description="Held-out questions. Default: a share of `data`.")
    held_out: float = Field(0.2, ge=0, le=1, description="That share. Unused if `eval_data` is given.")
    chunk_tokens: int = Field(512, ge=1, description="Length of a chunk of a document.")
    max_chunks: int = Field(
        64, ge=1, description="Chunks read in training; `cut` is the share of longer documents."
    )
    memory_tokens: int | None = Field(None, ge=1, description="Default: 10 for needles, else 128.")
    answer_tokens: int | None = Field(None, ge=1, description="Default: 6 for needles, else 64.")
    answer_prefill: str | None = Field(
        None, description="Opens the answer for the model. Default: `The answer is` for needles, else none."
    )
    memory_first: bool = Field(
        False, description="Put the memory before the chunk, as published. A group then shares little."
    )
    train_reward: Annotated[Literal["strict", "f1"], AnyCase] = Field(
        "strict", description="`f1` gives partial credit on documents, in training only."
    )
    needle_chunks: int = Field(2, ge=1, le=10_000, description="Chunks in a generated task.")
    blank_memory: bool = Field(False, description="Throw the memory away, to show that a task needs it.")


class MemAgent(BaseEnv):
    """Read a document chunk by chunk, rewriting a short memory, and answer from the memory alone.

    With no `--env.data`, the tasks are generated needles.
    """

    name = "memagent"
    env_config_cls = MemAgentConfig
    config: MemAgentConfig

    async def setup(self) -> None:
        config = self.config
        self.needles = not (config.data or config.eval_data)
        if self.needles:
            self.training = generate_needles("train", TRAINING_NEEDLES, config.needle_chunks)
            self.held_out = generate_needles("eval", config.eval_tasks, config.needle_chunks)
        elif config.eval_data:
            self.held_out = read_questions(config.eval_data)
            self.training = without(read_questions(config.data) if config.data else [], self.held_out)
        elif config.data:
            self.training, self.held_out = split_questions(read_questions(config.data), config.held_out)
        self.prompts = NEEDLES if self.needles else DOCUMENTS
        self.memory_tokens = config.memory_tokens or (10 if self.needles else 128)
        self.answer_tokens = config.answer_tokens or (6 if self.needles else 64)
        usual_prefill = "The answer is" if self.needles else ""
        self.prefill = usual_prefill if config.answer_prefill is None else config.answer_prefill

    def tasks(self, split: Split) -> list[Question]:
        return self.training if split == "train" else self.held_out

    async def rollout(self, task: Question, policy: Policy) -> Episode:
        chunks = self.chunks(task.document)
        read = chunks[: self.config.max_chunks] if policy.training else chunks
        memory = self.prompts.no_memory
        for chunk in read:
            prompt = self.prompts.for_turn(task.text, chunk, memory, self.config.memory_first)
            reply = await policy.chat(prompt, max_tokens=self.memory_tokens)
            if not self.config.blank_memory:
                memory = reply.text.strip() or memory
        prompt = self.prompts.for_answer(task.text, memory)
        reply = await policy.chat(prompt, max_tokens=self.answer_tokens, prefill=self.prefill)
        reward, metrics = self.score(task, self.prefill + reply.text, shaped=policy.training)
        return Episode(reward=reward, metrics=metrics | {"cut": float(len(read) < len(chunks))})

    def chunks(self, document: str | tuple[str, ...]) -> tuple[str, ...]:
        if not isinstance(document, str):
            return document
        # The text is cut where the tokens begin. Decoding each piece would break a character at its edge.
        encoded = self.tokenizer(
            document, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        cuts = [
            start
            for start, _ in encoded["offset_mapping"][self.config.chunk_tokens :: self.config.chunk_tokens]
        ]
        return tuple(document[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))

    def score(self, task: Question, reply: str, shaped: bool) -> tuple[float, dict[str, float]]:
        if self.needles:
            return grade_needle(reply, task.answers[0]), {}
        reward, metrics = grade(reply, task.answers)
        return max(reward, metrics["f1"]) if shaped and self.config.train_reward == "f1" else reward, metrics


if __name__ == "__main__":
    MemAgent.cli()
