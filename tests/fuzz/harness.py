"""Properties that run briefly and derandomized under pytest, and at length under `make fuzz`.

Nothing here imports torch, so that a fuzzing process is small and its memory can be limited.
"""

import random

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

VARIANTS = 20
COMMON = {
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
    "report_multiple_bugs": False,
}


def holds_for(strategy, *, vary=None, examples=(), draws=25):
    """Turn a function that checks one input into a test.

    Args:
        strategy: Draws an input, or the valid value that `vary` starts from.
        vary: Takes a drawn value and a `random.Random`, and returns an input. A draw costs far more than most
            parsers do, so each one is varied `VARIANTS` times.
        examples: Inputs that have found a fault. They are checked first.
        draws: The number of draws under pytest.
    """

    def decorate(check):
        def run(inputs, watch):
            for value in inputs:
                watch(value)
                try:
                    check(value)
                except Exception as error:
                    error.add_note(f"The input: {value!a:.5000}")
                    raise

        def search(watch):
            @given(strategy, st.integers(0, 2**64))
            def one_draw(value, variation):
                rng = random.Random(variation)
                run((vary(value, rng) for _ in range(VARIANTS)) if vary else [value], watch)

            return one_draw

        def test():
            run(examples, lambda value: None)
            settings(max_examples=draws, derandomize=True, **COMMON)(search(lambda value: None))()

        def fuzz(number, watch):
            """Run one round with this seed, and call `watch` before each input."""
            options = settings(max_examples=4 * draws, phases=[Phase.generate], derandomize=False, **COMMON)
            seed(number)(options(search(watch)))()

        test.fuzz = fuzz
        return test

    return decorate


def finish(coroutine):
    """Run a coroutine that never waits, without the cost of an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the coroutine waited for something")
