"""A run's metrics as curves of a bounded number of points, kept up to date line by line."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable

MOST_POINTS = 600

Line = dict[str, float]
Points = list[tuple[float, float]]


class _Series:
    """One metric, averaged in bins of neighbouring steps. The bin width doubles when there are too many."""

    def __init__(self) -> None:
        self.bins: list[tuple[float, float, int]] = []
        """For each bin: its last step, the sum of its values, and the number of its values."""
        self.width = 1
        self.steps, self.values = array("d"), array("d")

    def add(self, step: float, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)
        if len(self.bins) == MOST_POINTS and self.bins[-1][2] == self.width:
            pairs = zip(self.bins[::2], self.bins[1::2], strict=True)
            self.bins, self.width = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs], 2 * self.width
        _, total, count = self.bins.pop() if self.bins and self.bins[-1][2] < self.width else (0, 0.0, 0)
        self.bins.append((step, total + value, count + 1))


class Curves:
    """The curves of all metrics, built from the lines of `metrics.jsonl`."""

    def __init__(self) -> None:
        self.last: Line = {}
        self._series: dict[str, _Series] = defaultdict(_Series)

    def add(self, lines: Iterable[Line]) -> None:
        """Add lines in step order. The last step's line may be repeated, with an evaluation added to it."""
        for line in lines:
            known = self.last.keys() if self.last.get("step") == line["step"] else {"step", "format"}
            for name in line.keys() - known:
                self._series[name].add(line["step"], line[name])
            self.last = line

    def between(self, first_step: int | None, last_step: int | None) -> "Curves":
        """Return the curves within a range of steps, binned anew, so that a short range is exact."""
        if first_step is None and last_step is None:
            return self
        result = Curves()
        for name, series in self._series.items():
            start = 0 if first_step is None else bisect_left(series.steps, first_step)
            end = len(series.steps) if last_step is None else bisect_right(series.steps, last_step)
            result._series[name] = part = _Series()
            for index in range(start, end):
                part.add(series.steps[index], series.values[index])
        return result

    def widths(self) -> dict[str, int]:
        """Return the number of values that a full point averages, for each metric where that is not 1."""
        return {name: series.width for name, series in self._series.items() if series.width > 1}

    def points(self) -> dict[str, Points]:
        return {
            name: [(step, total / count) for step, total, count in series.bins]
            for name, series in self._series.items()
        }
