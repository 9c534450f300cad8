"""Each cell of the table of families in docs/models.md is true, and each family learns in a whole run."""

import asyncio
import contextlib

import pytest
import torch

from envlib.commands.serve import serve
from envlib.config import APIServerConfig, RunConfig, TrainerConfig
from envlib.env.runner import EnvRunner
from envlib.runtime.errors import DistaffError
from envlib.storage.run_dir import read_metrics
from modellib.attention import enable_packed_attention
from modellib.moe_routers import Routers
from server.inference.engine import Engine
from server.rollouts.api import RolloutApi
from tests.server.inference.test_engine import generate
from tests.support import (
    HYBRID,
    PACKABLE,
    ROOT,
    awkward_groups,
    embedded,
    save_tiny,
    serving,
    tiny_model,
    tuned_model,
    with_random_vectors,
)
from tests.toy_env import Toy
from tests.trainer.test_learner import error, obvious_gradient
from trainer.learner import Learner
from trainer.loop import train
from trainer.model.lora import add_adapter
from trainer.model.parallelize import _plan


def read_table():
    """Return the rows of the page's first table, by model type."""
    lines = (ROOT / "docs/models.md").read_text().partition("\n| family")[2].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {row[1]: dict(zip(header, row[1:], strict=True)) for row in rows}


TABLE = read_table()
CHUNKED = {"micro_batch_tokens": 24, "gradient_checkpointing": True}


def test_the_table_has_every_family_that_the_tests_pack():
    assert TABLE.keys() > PACKABLE.keys()


def gradients(model):
    return {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.requires_grad}


def with_adapter(model):
    add_adapter(model, TrainerConfig(lora_rank=2), "tiny", 0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.03)
    return model


@pytest.mark.parametrize("kind", TABLE)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_prefix_tree_and_lora_columns(kind, lora):
    """Each parameter is compared by itself, because the gradient of a sink or a decay is a tiny share."""

    def build(make):
        model = with_random_vectors(make(kind))
        return with_adapter(model) if lora else model

    assert TABLE[kind]["LoRA"] == "yes"
    groups, stock = awkward_groups(), build(tiny_model)
    obvious_gradient(stock, groups)
    expected = gradients(stock)
    for settings in [CHUNKED] if lora else [{}, CHUNKED]:
        learner = Learner(build(tuned_model), TrainerConfig(**settings))
        learner.backward(learner.samples(groups), 0)
        assert learner._policy.uses_tree == (TABLE[kind]["prefix tree"] == "yes")
        actual = gradients(learner.model)
        assert error(*(torch.cat([g.flatten() for g in side.values()]) for side in (actual, expected))) < 1e-4
        # A bias that shifts all of a query's logits alike has a gradient of pure rounding error.
        errors = {name: error(actual[name], value) for name, value in expected.items() if value.norm() > 1e-6}
        assert max(errors.values()) < 1e-3, max(errors, key=errors.get)


@pytest.mark.parametrize("kind", TABLE)
def test_the_cached_decoding_column(kind):
    with contextlib.closing(Engine(model := tuned_model(kind), 8, 2**24)) as engine:
        passes = []
        model.lm_head.register_forward_hook(lambda _, inputs, logits: passes.append(logits.shape[1]))
        deltas = generate(engine, [list(range(2, 42))] * 3, [4] * 3)
    batched_and_shared = (passes, [delta.cached_tokens for delta in deltas]) == ([3] * 4, [0, 39, 39])
    assert batched_and_shared == (TABLE[kind]["cached decoding"] == "yes")


def refusal(function, *args):
    try:
        function(*args)
    except DistaffError as refused:
        return str(refused)


@pytest.mark.parametrize("kind", TABLE)
def test_the_routing_replay_and_tensor_parallelism_columns(kind):
    model = tiny_model(kind)
    problem = refusal(Routers, model)
    replay = "yes" if problem is None else "no experts" if "has no experts" in problem else "no"
    split = "no" if enable_packed_attention(model) or refusal(_plan, model, 2) else "yes"
    assert (replay, split) == (TABLE[kind]["routing replay"], TABLE[kind]["tensor parallelism"])


RUNS = [(kind, 0) for kind in ["llama", "qwen3", "qwen3_moe", *HYBRID, "gpt_oss", "gemma2", "gemma3_text"]]
RUNS += [(kind, 2) for kind in ["qwen3_5_moe_text", "granitemoehybrid", "gpt_oss"]]


@pytest.mark.parametrize(("kind", "lora_rank"), RUNS)
async def test_a_run_keeps_the_server_and_the_trainer_in_agreement(kind, lora_rank, tmp_path, caplog):
    """The four parts of a run talk over HTTP as usual, but share this process."""
    folder, replay = save_tiny(tmp_path / "model", kind), TABLE[kind]["routing replay"] == "yes"
    trainer = {"steps": 2, "groups_per_step": 2, "learning_rate": 0.01, "device": "cpu"}
    trainer |= {"lora_rank": lora_rank, "routing_replay": replay}
    with (
        embedded(folder, replay, max_model_len=256) as url,
        contextlib.closing(RolloutApi(tmp_path, poll_seconds=0.2)) as api,
        serving(api.app()) as api_url,
    ):
        port = int(api_url.rpartition(":")[2])
        config = RunConfig(model=folder, trainer=trainer, inference={"urls": [url]}, api={"port": port})
        settings = Toy.env_config_cls(rollout_server_url=api_url, eval_tasks=0, group_size=4, max_tokens=12)
        runner = EnvRunner(Toy(settings, [APIServerConfig(base_url=url)]), seed=0, wait_timeout=60)
        await asyncio.gather(serve(runner), asyncio.to_thread(train, config, tmp_path))
    steps = [line for line in read_metrics(tmp_path) if "train/loss" in line]
    assert [line["step"] for line in steps] == [1, 2]
    assert all(line["train/grad_norm"] > 0 < line["train/fresh_tokens"] for line in steps)
    assert max(line["train/logprob_gap"] for line in steps) < 1e-3
    assert "padded rows" not in caplog.text
    assert "no KV cache" not in caplog.text
