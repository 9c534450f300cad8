import gc
import math
import time


def growth(function, unit, longest=64_000):
    """The exponent k in work = length ** k: 1 where it is linear, and 2 where it is quadratic.

    It compares two lengths by this thread's own processor time, so the machine's speed and load cancel out.
    """

    def work(length):
        text, tries = (unit * (length // len(unit) + 1))[:length], []
        for _ in range(3):
            began = time.thread_time()
            function(text)
            tries.append(time.thread_time() - began)
        return min(tries) + 2e-5  # below this, a reading is mostly the clock

    gc.disable()
    try:
        return math.log(work(longest) / work(longest // 32), 32)
    finally:
        gc.enable()
