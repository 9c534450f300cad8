import asyncio
import contextlib
import gc
import sys
import tempfile
import threading
import time
import weakref

import pytest

from envlib.runtime import heartbeat
from envlib.runtime.heartbeat import SAMPLE_SECONDS, Sample, StatusFile
from tests.support import finished, wait_until


@pytest.fixture(autouse=True)
def only_these_threads(monkeypatch):
    """Other tests leave idle engines behind, and may read from the disk."""
    monkeypatch.setattr(heartbeat, "_watches", {})
    monkeypatch.setattr(heartbeat, "_blocks_read", lambda: 0)


@contextlib.contextmanager
def thread_in(work, **options):
    done, entered = threading.Event(), threading.Event()

    def run():
        with heartbeat.watched(**options):
            entered.set()
            work(done)

    thread = threading.Thread(target=run)
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def still_for(samples):
    return wait_until(lambda: heartbeat.take_sample(0).still_seconds >= samples * SAMPLE_SECONDS, 30)


def moves_again_and_again():
    return all(wait_until(lambda: heartbeat.take_sample(0).still_seconds == 0, 30) for _ in range(4))


def polls_for_ever(done):
    while not done.is_set():
        time.sleep(0.2)


def computes(done):
    while not done.is_set():
        time.sleep(0.01)
        time.sleep(0.01)


def waits_for_a_peer(done):
    with heartbeat.idle():
        done.wait()


def runs_an_event_loop(done):
    async def main():
        heartbeat.beat_on_event_loop()
        await asyncio.to_thread(done.wait)

    asyncio.run(main())


@pytest.mark.parametrize("work", [threading.Event.wait, polls_for_ever])
def test_a_stuck_thread_is_noticed_although_another_works(work):
    with thread_in(work), thread_in(computes):
        assert still_for(5)


@pytest.mark.parametrize("work", [computes, runs_an_event_loop])
def test_a_working_thread_makes_progress(work):
    with thread_in(work):
        assert moves_again_and_again()
        assert not heartbeat.take_sample(0).idle


def test_a_slow_read_is_progress(monkeypatch):
    with thread_in(threading.Event.wait):
        assert still_for(2)
        monkeypatch.setattr(heartbeat, "_blocks_read", iter(range(1, 99)).__next__)
        assert [heartbeat.take_sample(0).still_seconds for _ in range(3)] == [0, 0, 0]


def test_only_beats_count_for_a_thread_that_watches_another_process():
    with thread_in(computes, by_stack=False):
        assert still_for(10)


def test_waiting_for_another_process_is_never_a_stall():
    with thread_in(waits_for_a_peer):
        wait_until(lambda: heartbeat.take_sample(0).idle)
        assert [heartbeat.take_sample(7) for _ in range(5)] == [Sample(7, True, 0)] * 5


def test_a_sample_keeps_no_frame_alive():
    class Activations:
        pass

    references, sampled = [], threading.Event()

    def forward():
        activations = Activations()
        references.append(weakref.ref(activations))
        sampled.wait()

    gc.disable()
    try:
        with thread_in(lambda done: (forward(), done.wait())):
            wait_until(lambda: references)
            heartbeat.take_sample(0)
            sampled.set()
            assert wait_until(lambda: references[0]() is None, 30)
    finally:
        gc.enable()


def test_the_parts_of_a_status_file_are_independent():
    with tempfile.TemporaryFile() as file:
        status = StatusFile(file.fileno())
        assert (status.read_sample(), status.gave_up(), status.read_note()) == (Sample(), False, "")
        status.write_note("a long note")
        status.write_sample(Sample(3, True, 0.5))
        status.write_note("short")
        assert (status.read_sample(), status.gave_up(), status.read_note()) == (
            (3, True, 0.5),
            False,
            "short",
        )
        status.mark_gave_up()
        assert status.gave_up()


def test_a_stuck_process_with_no_launcher_logs_its_stack_and_exits():
    code = """
import threading
from envlib.runtime import heartbeat
def all_reduce():
    threading.Event().wait()
with heartbeat.exit_when_stalled(1):
    all_reduce()
"""
    status, output = finished(sys.executable, "-c", code)
    assert (status, "stall_timeout" in output, "in all_reduce" in output) == (heartbeat.CRASHED, True, True)
