"""The wording of MemAgent's two kinds of call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompts:
    question: str
    chunk: str
    memory: str
    rewrite: str
    answer: str
    no_memory: str
    separator: str

    def turn(self, question: str, chunk: str, memory: str, memory_first: bool) -> str:
        """With the chunk first, the episodes of a group share all of the prompt up to their memories."""
        middle = [self.chunk.format(chunk), self.memory.format(memory)]
        parts = [self.question.format(question), *(middle[::-1] if memory_first else middle), self.rewrite]
        return self.separator.join(parts)

    def final(self, question: str, memory: str) -> str:
        return self.separator.join([self.question.format(question), self.memory.format(memory), self.answer])


DOCUMENTS = Prompts(
    question="<question>\n{}\n</question>",
    chunk="<excerpt>\n{}\n</excerpt>",
    memory="<notes>\n{}\n</notes>",
    rewrite="Write the notes anew. Keep what is still useful, and add what the excerpt gives to the answer.",
    answer="Answer the question from the notes. Put the answer, and nothing else, in \\boxed{}.",
    no_memory="There are no notes yet.",
    separator="\n\n",
)

# On a laptop every token costs.
NEEDLES = Prompts(
    question="Question: {}",
    chunk="Text: {}",
    memory="Notes: {}",
    rewrite="Rewrite the notes to help answer the question.",
    answer="Answer the question.",
    no_memory="none",
    separator="\n",
)
