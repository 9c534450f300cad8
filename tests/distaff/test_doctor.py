"""`distaff doctor` on environments that are broken on purpose."""

import shutil
from typing import Literal

import pytest

from distaff.doctor.command import doctor
from distaff.doctor.findings import reward_by_length
from envlib import BaseEnv, BaseEnvConfig, DistaffError, Episode, ScoredDataGroup
from envlib.config import RunConfig
from envlib.types.episode import merge_calls
from tests.support import completion, embedded, free_port, save_tiny

Fault = Literal["none", "flat", "truncated", "crash", "long", "leak", "length", "tools"]


class Config(BaseEnvConfig):
    fault: Fault = "none"


class Broken(BaseEnv):
    env_config_cls = Config

    def tasks(self, split):
        first = 0 if split == "train" else 99 if self.config.fault == "leak" else 100
        return [{"id": f"{split}-{n}", "text": f"task {n}"} for n in range(first, first + 100)]

    async def rollout(self, task, policy):
        fault = self.config.fault
        prompt = "long " * 3000 if fault == "long" and task["id"][-1] in "02468" else task["text"]
        reply = await policy.chat(
            prompt,
            max_tokens=1 if fault == "truncated" else 12,
            stop=list("aeiou0123456789"),
            tools=[{"name": "f"}] * (fault == "tools"),
        )
        if fault == "crash" and reply.token_ids[0] % 4 == 0:
            raise KeyError("answer")
        rewards = {
            "flat": 1,
            "truncated": reply.token_ids[0] * (reply.finish_reason == "stop"),
            "length": len(reply.text),
        }
        return Episode(reward=rewards.get(fault, reply.token_ids[0] % 3))


def report(model, url, capsys, teacher=None, **env):
    """Return the topics of the faults that `doctor` reports, and its whole output."""
    values = {"model": model, "inference": {"urls": [url]}, "trainer": {"device": "cpu"}}
    values["teacher"] = {"model": teacher}
    try:
        doctor(RunConfig(**values, env={"type": f"{__file__}:Broken"} | env), None, None, groups=6)
        faults = []
    except DistaffError as error:
        faults = str(error).rpartition(": ")[2].split(", ")
    return faults, " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("fault", "topics", "words"),
    [
        ("none", [], "No fault was found"),
        ("tools", [], "The template writes no calls, so Distaff does"),
        ("flat", ["rewards"], "6 of 6 groups have no signal"),
        ("truncated", ["length limit"], "Raise env.max_tokens"),
        ("crash", ["errors"], "KeyError: 'answer'"),
        ("long", ["prompts"], "raise inference.max_model_len"),
        (
            "leak",
            ["held-out tasks"],
            "1 of 100 are in both training and evaluation, such as {'text': 'task 99'}",
        ),
        ("length", ["reward and length"], "follows length alone"),
    ],
)
def test_each_fault_of_an_environment_is_named_and_no_other(
    tiny_folder, inference_url, capsys, fault, topics, words
):
    faults, output = report(tiny_folder, inference_url, capsys, fault=fault)
    assert (faults, words in output) == (topics, True), output


@pytest.mark.parametrize(("spread", "verdict"), [(0, "FAULT"), (10, "note")])
def test_a_right_answer_that_is_short_only_for_its_task_is_no_fault(spread, verdict):
    def group(task):
        outcomes = [(1, 1), (1, 1), (0, 2), (0, 3), (0, 4)]
        calls = [(reward, completion([5], [6] * (length + spread * task))) for reward, length in outcomes]
        episodes = [Episode(reward=reward, traces=merge_calls([([], call)])) for reward, call in calls]
        return ScoredDataGroup.from_episodes(episodes, 1.0)

    assert reward_by_length([group(task) for task in range(4)]).verdict == verdict


def test_a_server_that_is_down_or_holds_other_weights_is_named(tiny_folder, tmp_path, capsys):
    assert report(tiny_folder, f"http://127.0.0.1:{free_port()}", capsys)[0] == ["servers"]
    with embedded(save_tiny(tmp_path / "other", seed=1)) as url:
        assert report(tiny_folder, url, capsys)[0] == ["logprob mismatch"]


def test_another_tokenizer_is_named(tiny_folder, inference_url, tmp_path, capsys):
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace("<start>", "<begin>")
    )
    assert report(tiny_folder, inference_url, capsys, tokenizer_name=str(other))[0] == ["tokenizer"]


@pytest.mark.parametrize("template", ["", "<start>assistant\n"])
def test_a_chat_template_that_is_missing_or_drops_the_prompt_is_named(tmp_path, capsys, template):
    folder = save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    with embedded(folder) as url:
        assert report(folder, url, capsys)[0][0] == "chat template"


UNREADABLE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}RUN {{ c.function }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def test_a_call_that_cannot_be_read_back_is_a_fault_only_if_tools_are_offered(tmp_path, capsys):
    folder = save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(UNREADABLE)
    with embedded(folder) as url:
        for fault, topics in [("none", []), ("tools", ["tool calls"])]:
            faults, output = report(folder, url, capsys, fault=fault)
            assert (faults, 'cannot be read back: the template writes "RUN' in output) == (topics, True)


def test_with_a_teacher_equal_rewards_are_no_fault_and_its_memory_counts(tiny_folder, inference_url, capsys):
    faults, output = report(tiny_folder, inference_url, capsys, teacher=tiny_folder, fault="flat")
    assert faults == []
    assert "The teacher still gives a signal" in output
    assert "trainer: teacher" in output
