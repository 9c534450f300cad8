"""An environment of verifiers' old API. The reward is half of the reply's length."""

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI


def length(completion):
    if completion[-1]["content"] == "crash":
        raise OSError("the grader is down")
    return len(completion[-1]["content"])


def rank(completions):
    return list(range(len(completions)))


def load_environment(compare=False, judge=False):
    rows = Dataset.from_list([{"question": f"Say {n}.", "answer": ""} for n in range(40)])
    rubric = vf.Rubric(funcs=[length, rank][: 1 + compare], weights=[0.5, 1.0][: 1 + compare])
    if judge:
        rubric = vf.RubricGroup([rubric, vf.JudgeRubric(judge_client=AsyncOpenAI(api_key="none"))])
    return vf.SingleTurnEnv(dataset=rows, rubric=rubric)
