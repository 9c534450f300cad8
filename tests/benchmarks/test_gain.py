import json
import sys

from tests.support import ROOT, finished


def test_the_gain_is_paired_by_task_and_needs_the_same_tasks(tmp_path):
    def write(name, rewards):
        lines = [{"place": n, "id": n, "reward": r, "metrics": {"f1": r / 2}} for n, r in rewards]
        (tmp_path / name).write_text("\n".join(map(json.dumps, [{"format": 1}, *lines])))

    def gain(*specs):
        return finished(sys.executable, ROOT / "benchmarks/learning/gain.py", *specs, cwd=tmp_path)

    write("a.jsonl", [(0, 0), (1, 10)])
    write("b.jsonl", [(1, 13), (0, 0), (0, 2)])
    write("c.jsonl", [(0, 1)])
    assert gain("a.jsonl", "b.jsonl")[1].endswith("after 7.000 ± 6.000, gain 2.000 ± 1.000\n")
    assert gain("a.jsonl:f1", "a.jsonl")[1].endswith("gain 2.500 ± 2.500\n")
    assert gain("a.jsonl", "c.jsonl") == (1, "1 tasks are scored in only one of the files\n")
