"""`make fuzz` reports a wrong result, a hang and a blow-up of memory, each with its input."""

import re
import sys

import pytest

from tests.support import ROOT, finished

TARGET = """
import re
from hypothesis import strategies as st
from tests.fuzz.harness import holds_for

@holds_for(st.just(77), draws=1)
def test_it(number):
    {body}
"""
BODIES = {
    "sound": "assert number",
    "wrong": "assert number < 5",
    "stuck": "re.match('(a+)+b', 'a' * number)",
    "greedy": "bytes(number << 25)",
}
DRIVER = """
import sys, hypothesis.strategies, tests.fuzz.__main__ as command
sys.path.append(sys.argv[1])
command.HANG_SECONDS = 0.5
print([command.passes(name, 0, 1) for name in sys.argv[2:]])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
def test_each_kind_of_failure_is_reported_with_its_input(tmp_path):
    for name, body in BODIES.items():
        (tmp_path / f"{name}.py").write_text(TARGET.format(body=body))
    _, output = finished(sys.executable, "-c", DRIVER, tmp_path, *BODIES, cwd=ROOT)
    verdicts = re.findall(r"(FAILED|HUNG) at input \d+, in test_it: 77\n", output)
    assert verdicts == ["FAILED", "HUNG", "FAILED"], output
    assert "MemoryError" in output and output.endswith("[True, False, False, False]\n")
