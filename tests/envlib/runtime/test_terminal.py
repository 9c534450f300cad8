"""Text from data or from a model cannot control the terminal, or pass for one of Distaff's warnings."""

import sys
import unicodedata
from contextlib import closing

import pytest

from distaff.doctor.command import Trial
from distaff.doctor.findings import Finding
from distaff.launcher.progress import Progress
from distaff.launcher.supervisor import _is_warning
from envlib import progress_bar
from envlib.config import RunConfig
from envlib.env.health import count_causes
from envlib.runtime.terminal import printable
from tests.support import finished

CONTROLS = "\x1b\x07\x08\x9b\u202e\u2028\ud83d"
TEXT = f"seen{CONTROLS}\r\n12:00:00 WARNING forged"
SCRIPT = """
import asyncio, logging, threading, warnings
from envlib.runtime.errors import DistaffError, command

def fail():
    raise ValueError(TEXT)

with command():
    logging.getLogger("distaff").warning("real %s", TEXT, exc_info=ValueError(TEXT))
    logging.getLogger("asyncio").error(TEXT)
    warnings.warn(TEXT)
    (thread := threading.Thread(target=fail)).start()
    thread.join()
"""


def test_every_control_character_is_escaped_and_other_text_is_kept():
    everything = "".join(map(chr, range(0x10000)))
    left = {char for char in printable(everything) if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")}
    assert left == {"\t"}
    assert printable("naïve 数学 👩\u200d🔬 \\boxed\x1b[2J\n") == "naïve 数学 👩\u200d🔬 \\boxed\\x1b[2J\\n"


@pytest.mark.parametrize("ending", ["DistaffError(TEXT)", "ValueError(TEXT)", "OSError(2, TEXT)"])
def test_nothing_that_a_command_logs_is_raw(ending):
    status, output = finished(sys.executable, "-c", f"TEXT = {TEXT!a}{SCRIPT}    raise {ending}")
    assert (status, output.count(r"seen\x1b"), set(output) & set(CONTROLS)) == (1, 6, set()), output
    assert ["real" in line for line in output.splitlines() if _is_warning(line)] == [True]
    assert not [line for line in output.splitlines() if line.startswith("12:00:00  WARNING forged")]


def test_nothing_that_the_launcher_the_doctor_or_a_bar_shows_is_raw(tmp_path, capsys):
    with closing(Progress(tmp_path, RunConfig().trainer)) as progress:
        progress.log(TEXT)
    Trial(RunConfig(), 1).report(TEXT, [Finding("FAULT", "errors", TEXT)])
    print(count_causes([TEXT]))
    with progress_bar(TEXT, "rows", 1):
        pass
    output = "".join(capsys.readouterr())
    assert output.count(r"seen\x1b") >= 5 and not set(output) & set(CONTROLS)
