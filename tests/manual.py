"""The manual's pages, as code blocks and commands."""

import re
import shlex

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = [f"--set={item}" for item in ("trainer.steps=1", "trainer.groups_per_step=1", "env.eval_tasks=2")]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    lines = block.replace("\\\n", " ").replace(" &\n", "\n").replace(" & ", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
