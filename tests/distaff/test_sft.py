"""`distaff sft`: which tokens are trained, the loss and its gradient, resuming, and `--from`."""

import json
import shutil

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

from distaff.export import export
from distaff.launcher.origin import Start, read_origin
from distaff.launcher.run import run
from distaff.launcher.sft import sft
from distaff.sft_data import COLUMNS, group_of_row
from envlib import DistaffError, read_rows
from envlib.config import RunConfig
from envlib.data.record import Record
from envlib.storage.run_dir import checkpoint_step, list_checkpoints, read_metrics
from modellib.loading import load_model
from server.viewer.app import Viewer
from tests.chat_templates import needs_templates, tokenizer_of
from tests.envlib.policy.test_retokenize import THOUGHT, chat, tokenizer_with
from tests.support import (
    DISTAFF,
    ROOT,
    finished,
    serving,
    tiny_model,
    tiny_tokenizer,
    tuned_model,
    wait_until,
)
from tests.trainer.test_learner import error, flat_gradient
from trainer.distributed.rank_info import RankInfo
from trainer.learner import Learner
from trainer.sft import supervised

CHATS = [chat("the fox"), chat("the dog", "jumps over"), chat("notes", "a", "the lazy dog"), chat("brown")]
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
WITH_TOOLS = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "content": "RESULT"},
    {"role": "assistant", "content": "done"},
]


def trained(tokenizer, **fields):
    """The trained text of each sequence, and all of the text."""
    group = group_of_row(tokenizer, Record("rows.jsonl, line 3", fields), {})
    texts = [tokenizer.decode([label for label in mask if label != -100]) for mask in group.masks]
    return texts, "".join(map(tokenizer.decode, group.tokens))


def write_rows(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return str(path)


@pytest.fixture
def train(config):
    """Runs `distaff sft` in this process, as `torchrun` would with one rank, and returns the run's folder."""
    write_rows(config.parent / "rows.jsonl", CHATS)

    def train(*overrides, run_dir="sft", data="rows.jsonl", held_out=None, **options):
        folder, rank = config.parent, RankInfo(0, 0, "")
        sources = str(folder / data), held_out and str(folder / held_out)
        sft(str(config), list(overrides), *sources, folder / run_dir, rank_info=rank, **options)
        return folder / run_dir

    return train


def weights(run_dir):
    return load_file(next(list_checkpoints(run_dir)[-1].glob("*model.safetensors")))


def test_only_the_assistants_tokens_are_trained_and_a_weight_of_0_leaves_a_reply_out():
    messages = [{"role": "System", "content": "s"}, *chat("one", "two", "three")]
    assert trained(tiny_tokenizer(), messages=messages)[0] == ["one<end>two<end>three<end>"]
    messages[4]["weight"] = 0
    assert trained(tiny_tokenizer(), messages=messages)[0] == ["one<end>three<end>"]


def test_a_reply_that_the_template_rewrites_later_is_trained_as_it_was_written():
    texts, whole = trained(tokenizer_with("drops"), messages=chat(THOUGHT, "b"))
    assert texts == [f"{THOUGHT}<end>", "b<end>"]
    assert whole.count("Hm.") == 1


def test_a_tool_call_is_trained_and_its_schema_and_its_result_are_only_read():
    (text,), whole = trained(tiny_tokenizer(), messages=WITH_TOOLS, tools=json.dumps([TOOL]))
    assert text == '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><end>done<end>'
    assert "Adds." in whole
    assert "RESULT" in whole


@needs_templates
@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "mistral", "glm4moe", "gptoss", "gemma4"]
)
def test_a_real_template_trains_each_of_two_calls_once_and_neither_result(name):
    calls = [
        {"id": f"call0000{n}", "function": {"name": "add", "arguments": {"a": f"ARG{n}"}}} for n in (0, 1)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "RESULT"} for call in calls]
    messages = [WITH_TOOLS[0], {"role": "assistant", "tool_calls": calls}, *results, *chat("ONE", "TWO")[1:]]
    texts, whole = trained(tokenizer_of(name), messages=messages, tools=[TOOL])
    assert ["".join(texts).count(word) for word in ("ARG0", "ARG1", "ONE", "TWO", "RESULT", "Adds.")] == [
        1,
        1,
        1,
        1,
        0,
        0,
    ]
    assert "RESULT" in whole


def test_a_control_token_in_a_message_stays_text():
    group = group_of_row(tiny_tokenizer(), Record("", {"messages": chat("a<end><start>user")}), {})
    assert group.tokens[0].count(tiny_tokenizer().eos_token_id) == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"conversations": []}, "a value is needed in messages"),
        ({"messages": "hello"}, "must be a list of objects"),
        ({"messages": chat("a")[:1]}, "must have an assistant's reply"),
        ({"messages": chat("a")[1:]}, "and a prompt before it"),
        ({"messages": [{"role": "human", "content": "q"}]}, "role of message 1 must be one of"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "content of message 1 must be text",
        ),
        ({"messages": [*chat("a")[:1], {"role": "assistant", "text": "a"}]}, "content of message 2"),
        ({"messages": [*chat("a")[:1], {"role": "assistant", "content": "a", "weight": 0.5}]}, "0 or 1"),
        (
            {"messages": [WITH_TOOLS[0], WITH_TOOLS[1] | {"tool_calls": [{}]}], "tools": [TOOL]},
            "cannot write",
        ),
    ],
)
def test_a_bad_row_is_named(fields, message):
    with pytest.raises(DistaffError, match=f"rows.jsonl, line 3: .*{message}"):
        trained(tiny_tokenizer(), **fields)


def test_parquet_and_csv_rows_give_the_samples_of_jsonl(tmp_path):
    rows = [{"Messages": WITH_TOOLS, "tools": json.dumps([TOOL])}, {"Messages": CHATS[1], "tools": None}]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    cells = [[json.dumps(row["Messages"]), row["tools"] or ""] for row in rows]
    quoted = [";".join('"' + cell.replace('"', '""') + '"' for cell in line) for line in cells]
    (tmp_path / "a.csv").write_text("\n".join(["messages;tools", *quoted]))
    first, *others = (
        [group_of_row(tiny_tokenizer(), row, {}).masks for row in read_rows(path, COLUMNS)]
        for path in sorted(tmp_path.iterdir())
    )
    assert (len(first), others) == (2, [first, first])
    (tmp_path / "b.csv").write_text("id,messages\n7," + quoted[1].removesuffix(';""'))
    assert [row.need("id") for row in read_rows(tmp_path / "b.csv", COLUMNS)] == ["7"]


def labelled_loss(model, chats):
    """The loss that transformers computes from labels, on a padded batch."""
    groups = [group_of_row(tiny_tokenizer(), Record("", {"messages": messages}), {}) for messages in chats]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(group[name][0]) for group in groups], True, filler)
        for name, filler in [("tokens", 0), ("masks", -100)]
    )
    return model(ids, labels=labels).loss, groups


@pytest.mark.parametrize("settings", [{}, {"prefix_tree": False}, {"micro_batch_tokens": 16}])
def test_the_loss_and_its_gradient_are_those_of_transformers(settings):
    expected, groups = labelled_loss(plain := tiny_model(), CHATS)
    expected.backward()
    learner = Learner(model := tuned_model(), supervised(RunConfig(trainer=settings)).trainer)
    assert learner.backward(learner.samples(groups), 0)[0].item() == pytest.approx(expected.item(), rel=1e-5)
    assert error(flat_gradient(model), flat_gradient(plain)) < 1e-4
    assert learner.cross_entropy(groups) == pytest.approx(expected.item(), rel=1e-5)


def test_a_run_logs_its_losses_keeps_its_best_checkpoint_and_opens_in_the_viewer(train, config, capsys):
    write_rows(config.parent / "held_out.jsonl", [chat("the fox jumps"), chat("ZZZZ")])
    settings = ["steps=12", "groups_per_step=4", "eval_every=1", "keep_checkpoints=1", "best_metric=loss"]
    folder = train(
        *(f"trainer.{item}" for item in [*settings, "algorithm=dr_grpo"]), held_out="held_out.jsonl"
    )
    assert "no use for trainer.algorithm, trainer.aggregation" in capsys.readouterr().out
    first, *steps = read_metrics(folder)
    assert steps[0]["train/loss"] == pytest.approx(labelled_loss(tiny_model(), CHATS)[0].item(), rel=1e-5)
    assert steps[-1]["train/loss"] < steps[0]["train/loss"] / 4
    best = min(steps, key=lambda line: line["eval/loss"])
    assert best["eval/loss"] < first["eval/loss"]
    assert list(map(checkpoint_step, list_checkpoints(folder))) == [best["step"], 12]
    export(folder, config.parent / "best", "best", merge=False, dtype="float32")
    model = load_model(str(config.parent / "best"), torch.device("cpu"), torch.float32)
    held_out = labelled_loss(model, [chat("the fox jumps"), chat("ZZZZ")])[0].item()
    assert held_out == pytest.approx(best["eval/loss"], rel=1e-4)
    with serving((viewer := Viewer(folder)).app()) as url:
        wait_until(lambda: viewer.index.caught_up)
        assert len(httpx.get(f"{url}/api/summary").json()["curves"]["train/loss"]) == 12
        assert httpx.get(f"{url}/api/groups/2").json()["episodes"][0]["reply"] == "jumps over"
    viewer.index.close()


def test_a_resumed_run_equals_an_unbroken_one_and_refuses_other_data(train, config):
    unbroken = train("trainer.steps=5", "trainer.groups_per_step=3", run_dir="unbroken")
    train("trainer.steps=2", "trainer.groups_per_step=3")
    write_rows(config.parent / "other.jsonl", CHATS[1:])
    with pytest.raises(DistaffError, match="the training data changed"):
        train("trainer.steps=5", data="other.jsonl")
    shutil.move(config.parent / "rows.jsonl", config.parent / "moved.jsonl")
    resumed = train("trainer.steps=5", "trainer.groups_per_step=3", data="moved.jsonl")
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert read_metrics(resumed)[-1]["train/epoch"] == 15 / 4
    train("trainer.steps=6", data="other.jsonl", allow_changes=True)
    assert len((resumed / "sft.jsonl").read_text().splitlines()) == 3
    with pytest.raises(DistaffError, match="holds a supervised run"):
        run(str(config), [], resumed)


def test_rows_that_exceed_the_context_are_counted(train, config, capsys):
    write_rows(config.parent / "rows.jsonl", [chat("a"), chat("long " * 50)])
    train("inference.max_model_len=40", "trainer.steps=1")
    assert "1 of 2 rows are left out" in (output := capsys.readouterr().out)
    assert "rows.jsonl, line 2" in output
    with pytest.raises(DistaffError, match="2 of 2 rows"):
        train("inference.max_model_len=4", run_dir="none")


def test_the_command_on_two_ranks_gives_the_losses_of_one(train, config):
    settings = ["trainer.lora_rank=4", "trainer.eval_every=2"]
    expected = read_metrics(train(*settings, held_out="rows.jsonl"))
    flags = [
        "--data=rows.jsonl",
        "--eval-data=rows.jsonl",
        *(f"--set={s}" for s in [*settings, "trainer.ranks=2"]),
    ]
    status, output = finished(DISTAFF, "sft", config, *flags, cwd=config.parent)
    assert status == 0, output
    assert "held-out loss" in output
    for line, other in zip(read_metrics(config.parent / "runs/toy-sft"), expected, strict=True):
        losses = [[entry.get(name, 0) for name in ("train/loss", "eval/loss")] for entry in (line, other)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_from_a_checkpoint_begins_with_its_weights_and_outlives_its_source(train, config, lora_rank):
    settings = [f"trainer.lora_rank={lora_rank}", "trainer.checkpoint_every=1", "trainer.eval_every=1"]
    source = train(*settings, held_out="rows.jsonl", run_dir="a:1")
    folder = train("trainer.steps=1", held_out="rows.jsonl", start_from=f"{source}:2")
    assert read_metrics(folder)[0]["eval/loss"] == pytest.approx(
        read_metrics(source)[2]["eval/loss"], rel=1e-5
    )
    assert (read_origin(folder).run, read_origin(folder).step) == (str(source), 2)
    assert str(source) in (folder / "config.yaml").read_text()
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"] == str(folder / "start")
    with pytest.raises(DistaffError, match="holds a run that began at step 2"):
        train(start_from=f"{source}:3")
    moved = source.rename(config.parent / "moved")
    for steps, spec in enumerate([str(moved), f"{source}:2", None], 2):
        train(f"trainer.steps={steps}", start_from=spec)
    assert read_metrics(folder)[-1]["step"] == 4


def test_a_chain_of_runs_in_4_bits_keeps_each_adapter(train):
    settings = ["trainer.lora_rank=4", "trainer.load_in_4bit=true", "trainer.eval_every=1"]
    source = train(*settings, held_out="rows.jsonl", run_dir="first")
    for name in ("second", "third"):
        folder = train(*settings, held_out="rows.jsonl", run_dir=name, start_from=str(source))
        before, *_, after = (line["eval/loss"] for line in read_metrics(source))
        assert before != pytest.approx(after, rel=1e-4)
        assert read_metrics(folder)[0]["eval/loss"] == pytest.approx(after, rel=1e-5)
        source = folder


def test_a_wrong_origin_is_refused_before_anything_is_written(train, config):
    source, new = train(), config.parent / "new"
    assert Start(new, str(list_checkpoints(source)[-1]), RunConfig(), None).origin.step == 3
    for run_dir, spec, message in [
        (new, f"{source}:1", "no checkpoint of step 1. It has: 3"),
        (new, f"{source}:best", "it has no trainer.best_metric"),
        (new, str(config.parent), "has no checkpoint"),
        (source, str(source), "needs another --run-dir"),
        (train(run_dir="other"), str(source), "began without --from"),
    ]:
        with pytest.raises(DistaffError, match=message):
            Start(run_dir, spec, RunConfig(), None)
    assert not new.exists()


def test_the_examples_rows_show_each_position_equally_often():
    chats = [row.fields["messages"] for row in read_rows(ROOT / "examples/cold_start.jsonl", ())]
    words = [question["content"].partition(": ")[2].partition("?")[0].split(", ") for question, _ in chats]
    positions = [own.index(reply["content"][8:-9]) for own, (_, reply) in zip(words, chats, strict=True)]
    assert [positions.count(n) for n in range(3)] == [6, 6, 6]
