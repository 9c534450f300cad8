"""The HTML page beside a `process` dump, which shows exactly the tokens that would be trained."""

import itertools
from pathlib import Path
from typing import Any

import jinja2

from envlib.types.episode import NO_LOSS
from envlib.types.group import ScoredDataGroup

MAX_GROUPS = 200

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ name }}: scored groups</title>
<style>
  :root { color-scheme: light dark }
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
  summary { cursor: pointer; overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
  pre { white-space: pre-wrap; overflow-wrap: anywhere; border-left: 3px solid #8885; padding-left: 1rem }
  mark { background: #3b82f640; color: inherit }
</style>
<h1>{{ name }}</h1>
<p>{{ groups | length }} of {{ total }} groups. <mark>Marked</mark> tokens are trained.</p>
{% for group, episodes in groups %}
<h2>Task {{ group.key }}{% if not group.has_signal() %} (all rewards equal){% endif %}</h2>
{% for error in group.errors %}<p>An episode failed. {{ error }}</p>{% endfor %}
{% for reward, sequences in episodes %}
<details><summary><b>{{ "%.3g" | format(reward) }}</b> {{ sequences[-1][-1][1][:200] }}</summary>
{% for spans in sequences %}<pre>
{%- for trained, text in spans -%}
{% if trained %}<mark>{{ text }}</mark>{% else %}{{ text }}{% endif %}
{%- endfor -%}
</pre>{% endfor %}
</details>
{% endfor %}
{% endfor %}
</html>
"""


def write_page(path: Path, name: str, groups: list[ScoredDataGroup], total: int, tokenizer: Any) -> None:
    """Write a page that shows `groups`, which are the first of the `total` groups in a dump."""
    sections = []
    for group in groups:
        rewards = group.rewards()
        sequences: dict[int, list[Any]] = {episode: [] for episode in rewards}
        for episode, tokens, mask in zip(group.episode_indices(), group.tokens, group.masks, strict=True):
            runs = itertools.groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1] != NO_LOSS)
            spans = [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]
            sequences[episode].append(spans)
        sections.append((group, zip(rewards.values(), sequences.values(), strict=True)))
    page = jinja2.Template(_PAGE, autoescape=True).render(name=name, groups=sections, total=total)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
