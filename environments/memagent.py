"""MemAgent (Yu et al., arXiv 2507.02259): answer a question about a document that is read in chunks."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from environments.common.demonstrations import DEMONSTRATE, Chat, answered
from environments.memagent_tasks.build import BUILD
from environments.memagent_tasks.chunks import Chunker
from environments.memagent_tasks.config import MemAgentConfig
from environments.memagent_tasks.grading import grade, last_boxed
from environments.memagent_tasks.haystacks import Haystack, Haystacks
from environments.memagent_tasks.needles import Needles, grade_needles
from environments.memagent_tasks.note_taking import note_taking
from environments.memagent_tasks.prompts import DOCUMENTS, NEEDLES, SHORT, Prompts
from environments.memagent_tasks.questions import Question, read_questions, remove_held_out
from environments.memagent_tasks.ruler import RULER
from envlib import (
    BaseEnv,
    DistaffError,
    Episode,
    Policy,
    PromptTooLong,
    ScriptedPolicy,
    Split,
    encode,
    hold_out,
    render_chat,
    run_cli,
)

__all__ = ["MemAgent", "MemAgentConfig"]

log = logging.getLogger("distaff")

TRAINING_NEEDLES = 10_000
MARGIN_TOKENS = 8
"""A safety margin, because a text can take a few more tokens inside a prompt than it does alone."""


class MemAgent(BaseEnv):
    """Read a document chunk by chunk, rewriting a short memory, and answer from the memory alone.

    With no `--env.data`, the tasks are generated needles.
    """

    name = "memagent"
    env_config_cls = MemAgentConfig
    config: MemAgentConfig

    # Data.

    async def setup(self) -> None:
        config = self.config
        self.questions: Sequence[Question]
        self.training: Sequence[Question]
        self.held_out: Sequence[Question]
        if config.needles:
            shape = config.needle_chunks, config.needle_kind, config.needle_count
            self.training = Needles("train", TRAINING_NEEDLES, *shape)
            self.questions = self.held_out = Needles("eval", config.eval_tasks, *shape)
        elif config.eval_data:
            self.questions = self.held_out = self._read(config.eval_data)
            self.training = remove_held_out(self._read(config.data) if config.data else [], self.held_out)
        elif config.data:
            self.questions = self._read(config.data)
            self.training, self.held_out = hold_out(self.questions, config.held_out, lambda task: task.text)

    def _read(self, source: str) -> list[Question]:
        if self.config.paragraphs:
            return Haystacks(source, None, seed=0, supporting_only=True).of_length(self.config.paragraphs)
        return read_questions(source)

    def tasks(self, split: Split) -> Sequence[Question]:
        return self.training if split == "train" else self.held_out

    def all_tasks(self) -> Sequence[Question]:
        return self.questions

    async def preflight(self) -> None:
        """Fail at start-up if even a short question overflows the context, as every task then would."""
        train, held_out = self.cached_tasks("train"), self.cached_tasks("eval")
        if tasks := train or held_out:
            short = tasks[0] if self.config.needles else replace(tasks[0], text="")
            self.document_budget(replace(short, document=("",)) if self.config.paragraphs else short)

    # Rollout.

    async def rollout(self, task: Question, policy: Policy) -> Episode:
        config, budget = self.config, self.document_budget(task)
        if config.whole_context:
            chunks = await self.chunker.chunks(task.document, budget)
            used = chunks if config.needles else chunks[:1]
            prompt = self.prompts.for_whole(task.text, " ".join(used))
        else:
            chunks = await self._chunks(task)
            used = chunks[: config.max_chunks] if policy.training else chunks
            prompt = self.prompts.for_answer(task.text, await self.remember(task, used, policy))
        if len(used) < len(chunks):
            self._log_truncation(task, len(used), len(chunks))
        completion = await policy.chat(prompt, max_tokens=config.budgets[1], prefill=config.prefill)
        episode = await self.grade(task, config.prefill + completion.text)
        if policy.training and config.train_reward == "f1":
            episode = replace(episode, reward=max(episode.reward or 0.0, episode.metrics["f1"]))
        return replace(episode, metrics=episode.metrics | {"cut": float(len(used) < len(chunks))})

    async def _chunks(self, task: Question) -> tuple[str, ...]:
        return self._given_chunks(task) or await self.chunker.chunks(task.document, self.config.chunk_tokens)

    def _given_chunks(self, task: Question) -> tuple[str, ...]:
        """Return the chunks of a document that is not split by tokens, and otherwise none."""
        if self.config.paragraphs and isinstance(task.document, Haystack):
            return tuple(task.document.paragraphs())
        return task.document if isinstance(task.document, tuple) else ()

    async def remember(self, task: Question, chunks: Sequence[str], policy: Policy) -> str:
        """Have the policy rewrite its memory after each chunk, and return the final memory."""
        memory = self.prompts.no_memory
        for chunk in chunks:
            prompt = self.prompts.for_turn(task.text, chunk, memory, self.config.memory_first)
            completion = await policy.chat(prompt, max_tokens=self.config.budgets[0])
            if not self.config.blank_memory:
                memory = completion.text.strip() or memory
        return memory

    def document_budget(self, task: Question) -> int:
        """Return the tokens that the context leaves for document text. Raises if a turn does not fit."""
        config, context = self.config, self.server.model.context
        memory, answer = config.budgets
        if context is None:
            return 2**31
        if config.whole_context:
            turn_tokens = self._prompt_tokens(self.prompts.for_whole(task.text, ""), config.prefill) + answer
            final_tokens, chunk_tokens = turn_tokens, 1
        else:
            turn_prompt = self.prompts.for_turn(task.text, "", "", config.memory_first)
            final_prompt = self.prompts.for_answer(task.text, "")
            turn_tokens = self._prompt_tokens(turn_prompt) + 2 * memory  # the memory is read, then written
            final_tokens = self._prompt_tokens(final_prompt, config.prefill) + memory + answer
            chunk_tokens = config.chunk_tokens
            if chunks := self._given_chunks(task):
                chunk_tokens = len(encode(self.tokenizer, max(chunks, key=len), literal=True))
        if (needed := max(turn_tokens + chunk_tokens, final_tokens)) > context:
            raise PromptTooLong(
                f"a turn needs up to {needed:,} tokens for the question, a chunk, the memory and the "
                f"completion, but the model's context is {context:,}. Lower env.chunk_tokens, "
                "env.memory_tokens or env.answer_tokens, or raise inference.max_model_len"
            )
        return context - turn_tokens

    @property
    def prompts(self) -> Prompts:
        return NEEDLES if self.config.needles else SHORT if self.config.short_prompts else DOCUMENTS

    @cached_property
    def chunker(self) -> Chunker:
        return Chunker(self.tokenizer)

    @cached_property
    def _truncated_ids(self) -> set[str | int]:
        return set()

    def _prompt_tokens(self, message: str, prefill: str = "") -> int:
        chat = [{"role": "user", "content": message}]
        prompt = render_chat(self.tokenizer, chat, **self.config.chat_template_kwargs) + prefill
        return len(encode(self.tokenizer, prompt)) + MARGIN_TOKENS

    def _log_truncation(self, task: Question, used: int, total: int) -> None:
        """Log each truncated document once. The first is a warning, which `distaff run` shows."""
        if task.id not in self._truncated_ids:
            level = logging.INFO if self._truncated_ids else logging.WARNING
            limit = "the context" if self.config.whole_context else "env.max_chunks"
            message = "%s truncates the document of task %s to %d of its %d chunks"
            log.log(level, message, limit, task.id, used, total)
            self._truncated_ids.add(task.id)

    # Reward.

    async def grade(self, task: Question, output: str) -> Episode:
        reward, metrics = (grade_needles if self.config.needles else grade)(output, task.answers)
        return Episode(reward=reward, metrics=metrics, answer=last_boxed(output))

    # Demonstrations.

    async def demonstration(self, task: Question) -> list[Chat]:
        """Note the supporting facts, and then answer from the notes."""
        config, document = self.config, task.document
        if not isinstance(document, Haystack) or config.whole_context or config.blank_memory:
            raise DistaffError(
                "demonstrations need raw HotpotQA and env.paragraphs, without env.whole_context or "
                "env.blank_memory"
            )
        turns = list(islice(note_taking(document), config.max_chunks))
        policy = ScriptedPolicy(turn.played for turn in turns)
        memory = await self.remember(task, [turn.paragraph for turn in turns], policy)
        opening = config.prefill + "\\boxed{" * ("\\boxed{" not in config.prefill)
        answer = answered(self.prompts.for_answer(task.text, memory), f"{opening}{task.answers[0]}}}")
        return [*map(answered, policy.prompts, (turn.right for turn in turns)), answer]

    @classmethod
    def cli(cls) -> None:
        run_cli(cls, build=BUILD, ruler=RULER, demonstrate=DEMONSTRATE)


if __name__ == "__main__":
    MemAgent.cli()
