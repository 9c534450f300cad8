"""Answer extraction and grading, in the shipped environments and the examples."""

import asyncio
import contextlib
import itertools
import math
import operator
import random
import re
import string
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

from hypothesis import strategies as st

from environments.longproc_tasks import (
    countdown,
    html_to_tsv,
    path_traversal,
    pseudo_to_code,
    tom_tracking,
    travel_planning,
)
from environments.longproc_tasks.countdown_trace import reference_completion, search
from environments.memagent_tasks import grading, needles
from environments.punchline import Punchline
from envlib import Completion, normalize_answer
from envlib.policy.tools import parse_tool_calls
from examples import agent, lookup, maths
from tests.environments.test_graders import GRADERS, PIECES
from tests.fuzz.harness import finish, holds_for
from tests.fuzz.inputs import TEXTS, damaged_json, garbled, is_linear

SEEDS = st.integers(0, 2**32).map(random.Random)
WORDS = st.lists(st.sampled_from(["a", "an", "The", "Rome", "bus", "7", "é", "yes"]) | TEXTS, max_size=6)
SIGNS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}


def edited(text, rng, pieces=()):
    """A completion that is still right, nearly right, or far from it."""
    chance = rng.random()
    if chance < 0.1:
        return text
    if chance < 0.25:
        lines = text.split("\n")
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
        return "\n".join(lines[: rng.choice([-1, None, None])])
    if chance < 0.4:
        return re.sub("[0-9]", lambda digit: rng.choice([digit[0]] * 8 + ["0", "2"]), text)
    if chance < 0.5:
        return re.sub(" [-+*/] ", lambda sign: rng.choice([sign[0], " + ", " - ", " * ", " / "]), text)
    return garbled(text, rng, [*PIECES, *pieces])


def with_edited_text(case, rng):
    return *case[:-1], edited(case[-1], rng)


def between(text, tag):
    """The body of a tag, which is empty if there is none."""
    opened = text.split(f"</{tag}>")[0].split(f"<{tag}>", 1) if f"</{tag}>" in text else []
    return opened[1].strip() if len(opened) == 2 else ""


def reward_of(grade):
    assert all(0 <= value <= 1 for value in [grade.reward, *grade.metrics.values()])
    assert grade.reward < 1 or grade.metrics["extraction_rate"] == 1
    return grade.reward


def slow_normalize(text):
    kept = [character for character in text.lower() if character not in string.punctuation]
    runs = ("".join(run) for _, run in itertools.groupby(kept, str.isalnum))
    return " ".join("".join(" " if run in ("a", "an", "the") else run for run in runs).split())


@holds_for(
    WORDS.map(" ".join),
    vary=lambda text, rng: garbled(text, rng, [" a", "An ", " an ", "THE", "_", "."]),
    draws=15,
)
def test_an_answer_is_normalized_as_it_is_one_character_at_a_time(text):
    assert normalize_answer(text) == slow_normalize(text)


def slow_boxed(text):
    *before, rest = text.strip()[-grading.TAIL :].split("\\boxed")
    body = rest.lstrip(" ")
    if before and body[:1] == "{":
        prefixes = (body[:end] for end in range(1, len(body) + 1))
        return next((one[1:-1] for one in prefixes if one.count("{") == one.count("}")), None)
    return body.split("$")[0] if before and body != rest else None


@holds_for(
    WORDS.map(" ".join).map(lambda gold: (gold, f"\\boxed{{no}} $\\boxed{{{{{gold}}}}}$")),
    vary=with_edited_text,
)
def test_the_last_box_is_read_and_scored(case):
    gold, text = case
    answer = slow_boxed(text)
    assert grading.last_boxed(text) == answer
    reward, metrics = grading.grade(text, [gold])
    assert reward in (0, 1) and 0 <= metrics["em"] <= min(metrics["sub_em"], metrics["f1"]) <= 1
    assert metrics["em"] == (slow_normalize(answer or "") == slow_normalize(gold) != "")
    if answer is None:
        assert reward == max(metrics.values()) == 0
    else:
        assert grading.grade(text, [gold, answer])[0] == 1 > grading.grade(text, [answer + "z"])[0]


PASSWORDS = st.lists(st.sampled_from(needles.PASSWORDS), min_size=1, max_size=3)


@holds_for(
    st.tuples(PASSWORDS, PASSWORDS),
    vary=lambda pair, rng: (pair[0], edited(", ".join(rng.choice(pair)), rng)),
    draws=10,
)
def test_only_exactly_the_passwords_are_rewarded(case):
    passwords, text = case
    words = "".join(one if one in string.ascii_lowercase else " " for one in text.lower()).split()
    reward, metrics = needles.grade_needles(text, passwords)
    assert reward == all((word in words) == (word in passwords) for word in needles.PASSWORDS)
    assert reward == (metrics["f1"] == 1) and 0 <= metrics["recall"] <= 1


def solves(body, nums, target):
    pool = list(nums)
    for line in body.split("\n"):
        match = re.fullmatch(
            r"\s*([0-9]{1,1000})\s*([-+*/])\s*([0-9]{1,1000})\s*=\s*([0-9]{1,1000})\s*", line
        )
        try:
            a, b, c = (int(match[group]) for group in (1, 3, 4))
            pool.remove(a)
            pool.remove(b)
            if SIGNS[match[2]](a, b) != c:
                return False
        except (TypeError, ValueError, ZeroDivisionError):
            return False
        pool.append(c)
    return pool == [target]


@st.composite
def countdowns(draw):
    gold = countdown.generate(draw(SEEDS), draw(st.integers(2, 4)), 9)
    nums, target = gold.values["nums"], gold.values["target"]
    searched = len(nums) == 4 and draw(st.booleans()) and search(nums, target)
    reference = reference_completion(*searched) if searched else gold.reference
    assert solves(between(reference, "Solution"), nums, target)
    return nums, target, searched[0] if searched else [], reference


@holds_for(countdowns(), vary=with_edited_text)
def test_a_countdown_is_rewarded_exactly_if_its_equations_hold(case):
    nums, target, trace, text = case
    correct = solves(between(text, "Solution"), nums, target)
    assert reward_of(countdown.grade(text, nums, target, trace)) == correct


ROUTES = st.builds(path_traversal.generate, SEEDS, st.integers(1, 4), st.just(1))


@holds_for(
    ROUTES.map(lambda gold: (between(gold.reference, "Route"), gold.reference)),
    vary=with_edited_text,
    draws=15,
)
def test_a_route_is_rewarded_exactly_if_it_is_the_gold(case):
    route, text = case
    grade, lines, gold = (
        path_traversal.grade(text, route),
        between(text, "Route").split("\n"),
        route.split("\n"),
    )
    assert reward_of(grade) == (lines == gold)
    right = max(count for count in range(len(gold) + 1) if lines[:count] == gold[:count])
    assert grade.metrics["partial_accuracy"] == right / len(gold)


ROWS = st.lists(st.tuples(*[st.sampled_from(["x", "y z", "12"])] * 2), min_size=1, max_size=4, unique=True)


def table(rows):
    return "Here:\n```tsv\nName\tPrice\n" + "\n".join(f"The {a}!\t{b.upper()}" for a, b in rows) + "\n```"


@holds_for(
    st.tuples(ROWS, ROWS), vary=lambda pair, rng: (*pair, edited(table(rng.choice(pair)), rng)), draws=15
)
def test_a_table_earns_the_f1_of_its_rows(case):
    rows, predicted, text = case
    gold = [tuple(cell.replace(" ", "") for cell in row) for row in rows]
    f1 = 2 * len(set(rows) & set(predicted)) / (len(rows) + len(predicted))
    assert math.isclose(html_to_tsv.grade(table(predicted), gold).reward, f1)
    grade = html_to_tsv.grade(text, gold)
    assert reward_of(grade) <= max(grade.metrics["precision"], grade.metrics["recall"]) + 1e-9


def beliefs(places):
    lines = (f"- Step {step}: Ann believes the key is in the {place}." for step, place in enumerate(places))
    return [f"{step} ann key {place}" for step, place in enumerate(places)], "\n".join(["Ann:", *lines])


@holds_for(
    st.lists(st.sampled_from(["box", "hall"]), min_size=1, max_size=4).map(beliefs),
    vary=lambda case, rng: (*case, edited(case[1], rng)),
    draws=10,
)
def test_beliefs_are_read_from_the_lines_with_a_dash_and_from_no_other(case):
    gold, reference, text = case
    reward_of(tom_tracking.grade(text, gold))
    others = [line for line in text.splitlines() if line.strip()[:1] != "-"]
    assert reward_of(tom_tracking.grade("\n".join([*others, reference, *others]), gold)) == 1
    assert tom_tracking.grade(f"{text}\n- Step 9: more", gold).reward == 0


def plan(stays):
    day, lines = 1, []
    for before, (city, days) in zip([None, *stays], stays, strict=False):
        lines += [f"**Day {day}:** Fly from {before[0]} to {city}."] if before else []
        lines.append(f"**Day {day}-{day + days - 1}:** Visit {city} for {days} days.")
        day += days - 1
    return "\n".join(["<Solving Procedure>", "Try.", "</Solving Procedure>", "<Plan>", *lines, "</Plan>"])


def slow_plan(body):
    total, last, flights = None, None, []
    for line in body.split("\n"):
        if match := re.search(r"European cities for (\d+) days", line):
            total = int(match[1])
        if (match := re.search(r"\d+-(\d+)", line)) and (last := int(match[1])) == total:
            break
        flights += re.findall(r"^.*Day (\d+).*from (\w+) to (\w+)", line)
    if not flights or last is None:
        return []
    cities, days = [flights[0][1], *(one[2] for one in flights)], [1, *(int(one[0]) for one in flights), last]
    return [(city, days[index + 1] - days[index] + 1) for index, city in enumerate(cities)]


STAYS = st.lists(
    st.tuples(st.sampled_from(["Oslo", "Rome", "Bath"]), st.integers(2, 12)), min_size=2, max_size=4
)


@holds_for(STAYS, vary=lambda stays, rng: (stays, edited(plan(stays), rng)), draws=15)
def test_a_plan_is_read_as_the_slow_patterns_read_it(case):
    stays, text = case
    assert travel_planning.grade(plan(stays), stays, plan(stays)).reward == 1
    reward = reward_of(travel_planning.grade(text, stays, plan(stays)))
    if len(body := between(text, "Plan")) < 1000:  # the slow patterns take cubic time
        assert travel_planning.parse_plan(body) == slow_plan(body)
        assert reward == (slow_plan(body) == stays)


@holds_for(TEXTS.map("So:\n```c++\nint main() {{ {} }}\n```\nDone.".format), vary=edited, draws=10)
def test_a_program_is_what_lies_between_the_first_and_the_last_fence(text):
    match = re.match("(?s)(?>.*?```cpp)(.*)```", text.replace("```c++", "```cpp"))
    assert pseudo_to_code.extract(text) == (match and match[1])


@holds_for(
    WORDS.map(" ".join).map("<think>{} a bus!</think> Ha.".format),
    vary=lambda text, rng: edited(text, rng, ["<think>", "</think>"]),
    draws=10,
)
def test_only_closed_reasoning_reaches_the_reward_model(text):
    async def reward(joke, reasoning):
        return 0.5

    env = SimpleNamespace(judge=SimpleNamespace(reward=reward))
    episode = finish(Punchline.grade(env, SimpleNamespace(punchline="The bus."), text))
    match = re.match("(?s)(?>.*?<think>)(.*?)</think>", text)
    reasoning = match[1].strip() if match else ""
    assert (episode.answer, episode.reward) == (reasoning, 0.5 if reasoning else -1)
    assert episode.metrics["has_punchline"] == ("bus" in slow_normalize(reasoning).split())


class Repeating:
    """A policy that always gives one completion."""

    training = False
    endpoint = contextlib.nullcontext

    def __init__(self, text):
        self.text = text

    async def chat(self, messages, **options):
        content, calls = parse_tool_calls(self.text)
        empty = {"prompt_ids": [], "token_ids": [], "logprobs": [], "versions": []}
        return Completion(text=self.text, finish_reason="stop", content=content, tool_calls=calls, **empty)


def example_answer(text, rng):
    call = damaged_json({"name": "shelf_of", "arguments": {"item": text}}, rng)
    answer = f"Lemon. On {lookup.shelf_of('P-1')}, 3 + 4 = 7"
    return rng.choice([f"<tool_call>{call}</tool_call>", edited(answer, rng, ["tiger"])])


def numbers_in(text):
    """Each run of digits, with its sign and its decimals."""
    runs = ["".join(run) for _, run in itertools.groupby(text, string.digits.__contains__)]
    numbers, before, may_have_decimals = [], "", False
    for run in runs:
        if run[0] in string.digits:
            if before == "." and may_have_decimals:
                numbers[-1] += f".{run}"
            else:
                numbers.append("-" * before.endswith("-") + run)
            may_have_decimals = "." not in numbers[-1]
        before = run
    return numbers


@holds_for(
    TEXTS,
    vary=example_answer,
    examples=['{"name": "shelf_of", "arguments": {"item": "\\ud83d"}}', "-7", "0.7", "7.", "1.2.7"],
    draws=10,
)
def test_the_examples_give_any_completion_its_reward(text):
    policy, lower = Repeating(text), text.lower()
    numbers = numbers_in(text)
    assert finish(maths.Maths.rollout(None, (3, 4), policy)).reward == (numbers[-1:] == ["7"])
    assert finish(lookup.Lookup.rollout(None, "P-1", policy)).reward == (lookup.shelf_of("P-1") in lower)

    async def answer(*arguments):
        return text

    with mock.patch.object(asyncio, "to_thread", answer):
        episode = finish(agent.Agent.rollout(None, ("apple", "tiger", "lemon"), policy))
    assert episode.reward == ("lemon" in lower and "apple" not in lower and "tiger" not in lower)


UNITS = st.lists(st.sampled_from(PIECES) | st.text(min_size=1, max_size=2), min_size=1, max_size=4).map(
    "".join
)


@holds_for(st.tuples(st.sampled_from(sorted(GRADERS)), UNITS, st.booleans()), draws=20)
def test_the_work_grows_in_proportion_to_the_text(case):
    name, unit, closed = case
    grader, before, after = GRADERS[name]
    assert is_linear(lambda text: grader(before + text + after * closed), unit)
