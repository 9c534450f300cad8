"""Generated tasks: one sentence among many gives a person's password."""

import random
import re

from environments.memory.questions import Question

PASSWORDS = """apple tiger piano rocket candle pepper button dragon lemon hammer castle monkey pillow silver
guitar rabbit carrot anchor pencil turtle wizard cherry basket mirror violin banana ladder spider copper
jacket tomato parrot magnet helmet butter cactus marble pirate walnut zebra""".split()  # noqa: SIM905

# No name is in both splits, so no held-out question is ever trained on.
NAMES = {
    "train": """Alice Ben Clara David Emma Frank Grace Henry Ivan Julia Kevin Laura Mark Nina Oscar Paul Rita
    Sam Tina Victor Wendy Adam Carl Diana""".split(),  # noqa: SIM905
    "eval": "Anna Bruce Chris Daniel Eva George Helen Jack Lucy Maria Peter Sarah".split(),  # noqa: SIM905
}
FILLER = [
    "The road was wet.",
    "A bus came late.",
    "The shop closed early.",
    "It rained all night.",
    "The room was quiet.",
    "A door stood open.",
    "The wind grew cold.",
    "The market was busy.",
    "Lunch was at noon.",
    "The train left slowly.",
    "A light went out.",
    "The hill was steep.",
    "Nobody took the stairs.",
    "The meeting ran long.",
    "A letter arrived today.",
    "The lake was calm.",
]
SENTENCES_PER_CHUNK = 3


def generate_needles(split: str, count: int, chunks: int) -> list[Question]:
    """The same tasks on every machine and under every seed."""
    return [_needle(split, index, chunks) for index in range(count)]


def _needle(split: str, index: int, chunks: int) -> Question:
    rng = random.Random(f"needle/{split}/{index}")
    name, password = rng.choice(NAMES[split]), rng.choice(PASSWORDS)
    sentences = [line for _ in range(chunks) for line in rng.sample(FILLER, SENTENCES_PER_CHUNK)]
    sentences[rng.randrange(len(sentences))] = f"{name}'s password is {password}."
    starts = range(0, len(sentences), SENTENCES_PER_CHUNK)
    document = tuple(" ".join(sentences[start : start + SENTENCES_PER_CHUNK]) for start in starts)
    return Question(index, f"What is {name}'s password?", (password,), document)


def grade_needle(reply: str, password: str) -> float:
    """1 if the reply holds the password and no other, so that a list of guesses earns nothing."""
    return float(set(re.findall(r"[a-z]+", reply.lower())) & set(PASSWORDS) == {password})
