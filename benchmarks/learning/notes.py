"""Print the share of HotpotQA's paragraphs whose titles are in the final memories of an evaluation."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from environments.memagent_tasks.haystacks import Haystack, Haystacks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evaluation", type=Path, metavar="FILE", help="from a run's `evaluations` folder")
    parser.add_argument("data", metavar="DATA", help="its env.eval_data")
    parser.add_argument("paragraphs", type=int, metavar="N", help="its env.paragraphs")
    args = parser.parse_args()
    questions = Haystacks(args.data, None, seed=0, supporting_only=True).of_length(args.paragraphs)
    noted: dict[str, list[bool]] = defaultdict(list)
    with args.evaluation.open(encoding="utf-8") as file:
        for entry in map(json.loads, file):
            document = questions[entry["place"]].document
            assert isinstance(document, Haystack)
            prompt = next(message["content"] for message in entry["messages"] if message["role"] == "user")
            memory = "\n" + prompt.partition("Notes: ")[2]
            for index in document.indices():
                title = document.pool[index].read().partition("\n")[0]
                noted["supporting" if index in document.facts else "other"].append(f"\n{title}:" in memory)
    for kind, values in noted.items():
        print(f"{kind}: {fmean(values):.1%} of {len(values):,}")


if __name__ == "__main__":
    main()
