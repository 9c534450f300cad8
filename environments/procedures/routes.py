"""Path traversal: follow the one link out of each city, and write the route down."""

import random
import re
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from environments.procedures.problem import Gold, Grade, leading_share, tag_body
from envlib.data.row import Row

TAG = "Route"
TRANSITS = ("bus", "train", "plane", "ferry")
CITIES = """Rome Paris London Berlin Madrid Vienna Dublin Prague Boston Denver Dallas Miami Tokyo Sydney Cairo
Delhi Moscow Athens Toronto Chicago Seattle Houston Munich Milan Venice Geneva Warsaw Lisbon Oslo Seoul
Beijing Mumbai Phoenix Atlanta Detroit Oxford Bristol Glasgow Naples Hamburg""".split()  # noqa: SIM905

SHORT_PROMPT = """Each city has one link out. Give the route between <Route> and </Route>, a step a line.

Links:
York to Bath by train.
Leeds to York by bus.
Route from Leeds to Bath:
<Route>
From Leeds, take a bus to York.
From York, take a train to Bath.
</Route>

Links:
{links}
Route from {start} to {goal}:"""


class RouteRow(BaseModel):
    context_nl: str
    question_repr: tuple[str, str]
    answer_nl: str


def read(row: Row, folder: Path) -> Gold:
    own = row.parse(RouteRow)
    start, goal = own.question_repr
    return _gold({"city_context": own.context_nl, "src_city": start, "dst_city": goal}, own.answer_nl.strip())


def generate(rng: random.Random, steps: int, extra_links: int) -> Gold:
    """A route, among further links that lead into it or past it."""
    count = steps + 1 + extra_links
    laps = -(-count // len(CITIES))
    names = [f"{city} {lap + 1}" if lap else city for lap in range(laps) for city in CITIES]
    cities = rng.sample(names, count)
    targets = [*cities[1 : steps + 1], *(rng.choice(cities[:place]) for place in range(steps + 1, count))]
    sources = [*cities[:steps], *cities[steps + 1 :]]
    links = [(a, b, rng.choice(TRANSITS)) for a, b in zip(sources, targets, strict=True)]
    route = "\n".join(f"From {a}, take a {transit} to {b}." for a, b, transit in links[:steps])
    rng.shuffle(links)
    listed = "\n".join(f"{a} to {b} by {transit}." for a, b, transit in links)
    return _gold({"links": listed, "start": cities[0], "goal": cities[steps]}, route)


def _gold(values: dict[str, object], route: str) -> Gold:
    return Gold(values, route, f"<{TAG}>\n{route}\n</{TAG}>", partial(grade, route=route))


def grade(reply: str, route: str) -> Grade:
    if (body := tag_body(reply, TAG)) is None:
        return Grade.of(False, 0.0, False, False)
    lines = body.split("\n")
    well_formed = all(re.fullmatch(r"From [^,]++, take a \w++ to .+\.", line) for line in lines)
    return Grade.of(body == route, leading_share(lines, route.split("\n")), True, well_formed)
