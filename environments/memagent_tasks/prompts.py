"""MemAgent's prompt templates."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Prompts:
    """The templates for one kind of task, with positional placeholders."""

    turn: str
    """Asks for a new memory. It takes the question, and then the chunk and the memory together."""
    final: str
    """Asks for the answer. It takes the question, and then the memory."""
    whole: str
    """The baseline's only prompt. It takes the document, and then the question."""
    chunk: str
    memory: str
    no_memory: str
    between: str = "\n"
    """Separates the chunk and the memory. It takes the question."""

    def for_turn(self, question: str, chunk: str, memory: str, memory_first: bool) -> str:
        """With the chunk first, a group's episodes share the whole prompt prefix up to their memories."""
        parts = [self.chunk.format(chunk), self.memory.format(memory)]
        between = self.between.format(question)
        return self.turn.format(question, between.join(parts[::-1] if memory_first else parts))

    def for_answer(self, question: str, memory: str) -> str:
        return self.final.format(question, self.memory.format(memory))

    def for_whole(self, question: str, document: str) -> str:
        return self.whole.format(document, question)


DOCUMENTS = Prompts(
    turn="<question>\n{}\n</question>\n{}\n"
    "Write the notes anew. Keep what is still useful, and add what the excerpt gives towards the answer.",
    final="<question>\n{}\n</question>\n{}\n"
    "Answer the question from the notes. Put the answer, and nothing else, in \\boxed{{}}.",
    whole="<text>\n{}\n</text>\n<question>\n{}\n</question>\n"
    "Answer the question from the text. Put the answer, and nothing else, in \\boxed{{}}.",
    chunk="<excerpt>\n{}\n</excerpt>",
    memory="<notes>\n{}\n</notes>",
    no_memory="There are no notes yet.",
)

# These prompts are short, for a laptop. They end with the memory, as episodes share no prefix beyond it.
NEEDLES = Prompts(
    turn="Rewrite the notes to help answer the question.\nQuestion: {}\n{}",
    final="Answer the question.\nQuestion: {}\n{}",
    whole="Answer the question.\nText: {}\nQuestion: {}",
    chunk="Text: {}",
    memory="Notes: {}",
    no_memory="none",
)

# A small model learns much sooner whether a text bears on a question if the question comes after the text.
SHORT = replace(
    NEEDLES,
    turn="Rewrite the notes to help answer the question.\n{1}",
    between="\nQuestion: {}\n",
    final="Answer the question.\n{1}\nQuestion: {0}",
)
