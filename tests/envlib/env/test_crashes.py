import asyncio
import tempfile

import pytest

from envlib.env.isolation.crashes import CrashGuard, CrashRecord, SetAside, task_label
from envlib.runtime.heartbeat import StatusFile


async def one_life(record, tasks, deadly):
    """Run tasks until a deadly one would kill the process. Returns the record as it is at that moment."""
    events, death = [], asyncio.Future()

    async def run(task):
        try:
            async with guard.running(task):
                events.append(f"+{task}")
                await asyncio.sleep(0)
                if task in deadly and not death.done():
                    death.set_result(status.read_note())
                await asyncio.sleep(0)
                events.append(f"-{task}")
        except SetAside:
            events.append(f"!{task}")

    with tempfile.TemporaryFile() as file:
        status = StatusFile(file.fileno())
        status.write_note(record.model_dump_json())
        guard = CrashGuard(status, 64)
        await asyncio.gather(*map(run, tasks))
        return CrashRecord.model_validate_json(death.result() if death.done() else status.read_note()), events


@pytest.mark.parametrize("deadly", ["a", "c", "e", "bd", "abcde"])
async def test_exactly_the_deadly_tasks_are_set_aside_each_after_three_crashes(deadly):
    record, crashes = CrashRecord(), 0
    while (record := (await one_life(record, "abcdea", deadly))[0]).running:
        record.add_crash()
        crashes += 1
    assert (sorted(record.set_aside), crashes) == (list(deadly), 3 * len(deadly))


async def test_one_crash_slows_nothing_and_a_task_that_finishes_is_cleared():
    record = CrashRecord(running=["a", "b"])
    assert record.add_crash() is None
    record, events = await one_life(record, "ab", "")
    assert (events, record.strikes) == (["+a", "+b", "-a", "-b"], {})


async def test_a_suspect_runs_alone():
    _, events = await one_life(CrashRecord(strikes={"c": 2}, set_aside=["x"]), "abcxde", "")
    events.remove("!x")
    assert " ".join(events) == "+a +b -a -b +c -c +d +e -d -e"


def test_tasks_have_distinct_labels_that_are_safe_to_print():
    labels = [
        task_label({"id": "q\x1b[2J\ud83d"}, "training", 3),
        task_label({"id": "q\x1b[2J\ud83d"}, "training", 4),
        task_label({"id": 7}, "training", None),
        task_label("x" * 999 + "a", "training", None),
        task_label("x" * 999 + "b", "training", None),
    ]
    assert len(set(labels)) == 5
    assert all(label.isascii() and label.isprintable() and len(label) < 200 for label in labels)
