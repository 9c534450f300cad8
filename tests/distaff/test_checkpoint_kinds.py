"""Training from each kind of checkpoint: the sampler agrees, the run resumes, and the export is right."""

import json
import shutil
import sys
import tarfile

import peft
import pytest
import torch

from distaff.export import export
from distaff.launcher.vllm import vllm_flags
from envlib import DistaffError
from envlib.config import InferenceConfig, RunConfig
from envlib.runtime.pretrained import load_tokenizer
from envlib.storage.run_dir import checkpoint_path
from modellib.loading import load_model
from server.inference.app import build_app, load
from tests import released
from tests.checkpoints import (
    FP8,
    MULTIMODAL,
    PROCESSOR,
    logits_of,
    quantized_copy,
    save_adapter,
    save_bitsandbytes,
    save_family,
    stock_model,
    tensors_in,
)
from tests.samples import make_adapter
from tests.servers import NewestVllm, proxy, publishing
from tests.support import ROOT, awkward_groups, embedded, finished, serving
from tests.trainer.distributed.rank_process import run_ranks, train
from trainer.checkpoint.integrity import read_state
from trainer.distributed.world import World
from trainer.offline import replay
from trainer.weight_sync.preflight import check_settings
from trainer.weight_sync.publisher import Publisher
from trainer.weight_sync.served_checkpoint import served_folder
from trainer.weight_sync.servers import ServerGroup
from trainer.workers import build_learner

CPU = torch.device("cpu")
LORA = {"lora_rank": 4}
QLORA = LORA | {"load_in_4bit": True}


def save_kind(root, kind):
    """Return the checkpoint, and the logits that it stands for."""
    family = {"fp8 multimodal": "qwen3_5", "multimodal adapter": "qwen3_5"}.get(kind, kind)
    plain, folder = save_family(root / "plain", family if family in MULTIMODAL else "llama"), root / "model"
    if kind.endswith("adapter"):
        return str(folder), save_adapter(plain, folder)
    if kind.startswith("fp8"):
        quantized_copy(plain, folder, *FP8)
    elif kind == "nf4":
        save_bitsandbytes(plain, folder, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    else:
        shutil.copytree(plain, folder)
    return str(folder), logits_of(stock_model(plain))


def config_of(model, **trainer):
    settings = {"groups_per_step": 2, "learning_rate": 2e-3, "weight_decay": 0.1, "device": "cpu"}
    return RunConfig(model=model, trainer=settings | trainer)


def write_dump(root):
    groups = [*awkward_groups(0), *awkward_groups(1)]
    (root / "dump.jsonl").write_text("".join(group.model_dump_json() + "\n" for group in groups))
    return root / "dump.jsonl"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


def assert_has_the_bases_architecture(out, base):
    was, now = (json.loads((folder / "config.json").read_text()) for folder in (base, out))
    assert (now["architectures"], now["vision_config"]) == (was["architectures"], was["vision_config"])
    old, new = tensors_in(base), tensors_in(out)
    changed = {name for name in old if not old[name].equal(new[name])}
    assert old.keys() == new.keys()
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert (out / PROCESSOR).read_text() == (base / PROCESSOR).read_text()


def assert_peft_applies_all_of(adapter, base, expected):
    model = stock_model(base)
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors_in(adapter)}
    assert layers <= dict(model.named_modules()).keys()
    assert_close(logits_of(peft.PeftModel.from_pretrained(model, adapter)), expected)


@pytest.mark.parametrize(
    ("kind", "trainer"),
    [
        *((kind, trainer) for kind in [*MULTIMODAL, "fp8", "adapter"] for trainer in ({}, LORA)),
        *((kind, QLORA) for kind in ("plain", "nf4", "adapter", "qwen3_5")),
        ("nf4", {}),
        ("fp8 multimodal", {}),
        ("multimodal adapter", LORA),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value) or "full",
)
def test_a_run_starts_from_the_checkpoint_updates_its_server_resumes_and_exports(tmp_path, kind, trainer):
    folder, start = save_kind(tmp_path, kind)
    config, run, rounds = config_of(folder, **trainer), tmp_path / "run", trainer == QLORA and kind != "nf4"
    learner = build_learner(config, World(CPU), None)
    if not rounds:
        assert_close(logits_of(load_model(folder, CPU, torch.float32, trainer == QLORA)), start)
    server = load(folder, InferenceConfig(device="cpu"), load_in_4bit=trainer == QLORA)
    try:
        with serving(build_app(server)) as url:
            served = config.model_copy(update={"inference": InferenceConfig(urls=[url])})
            publisher = Publisher(
                served, ServerGroup(served), learner, load_tokenizer(folder), tmp_path / "sent"
            )
            for step in range(2):
                learner.step(awkward_groups(step), step)
                assert publisher.publish(step + 1)["inference/probe_gap"] < 1e-4
    finally:
        server.engine.close()
    trained = logits_of(learner.model)
    assert (trained - start).abs().max() > 0.1

    for steps in (1, 2):
        replay(config_of(folder, steps=steps, keep_checkpoints=1, **trainer), write_dump(tmp_path), run, None)
    export(run, merged := tmp_path / "merged", None, True, "float32")
    export(run, unmerged := tmp_path / "unmerged", None, False, "float32")
    assert_close(logits_of(stock_model(merged)), trained)
    assert_close(logits_of(load_model(str(unmerged), CPU, torch.float32)), trained)
    is_adapter = (unmerged / "adapter_config.json").exists()
    assert is_adapter == (bool(trainer) and not kind.endswith("adapter"))
    if is_adapter and not rounds:
        assert_peft_applies_all_of(unmerged, tmp_path / "plain", trained)
    if (tmp_path / "plain" / PROCESSOR).exists():
        assert_has_the_bases_architecture(merged, tmp_path / "plain")


def test_a_multimodal_checkpoint_exports_in_bf16_without_its_base(tmp_path):
    folder, _ = save_kind(tmp_path, "qwen3_5")
    replay(config_of(folder), write_dump(tmp_path), tmp_path / "run", None)
    shutil.rmtree(folder)
    export(tmp_path / "run", out := tmp_path / "out", None, False, "bfloat16")
    saved = tensors_in(checkpoint_path(tmp_path / "run", 2))
    assert saved.keys() == tensors_in(tmp_path / "plain").keys()
    torch.testing.assert_close(tensors_in(out), {name: tensor.bfloat16() for name, tensor in saved.items()})
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert (out / PROCESSOR).exists()


def test_4_bit_loading_needs_lora_and_cannot_change_on_a_resume(tmp_path, tiny_folder):
    for trainer, message in [
        ({}, "needs a `lora_rank`"),
        (LORA | {"ranks": 2, "tensor_parallel": 2}, "be split"),
    ]:
        with pytest.raises(ValueError, match=message):
            config_of(tiny_folder, load_in_4bit=True, **trainer)
    replay(config_of(tiny_folder, steps=1, **QLORA), dump := write_dump(tmp_path), tmp_path / "run", None)
    with pytest.raises(DistaffError, match=r"trainer\.load_in_4bit was True"):
        replay(config_of(tiny_folder, **LORA), dump, tmp_path / "run", None, allow_changes=True)


@pytest.mark.long
def test_two_ranks_train_each_kind_as_one_does(tmp_path, subtests):
    cases = {"fp8 multimodal": {}, "gemma3": {}, "qwen3_5": QLORA, "adapter": {}}
    folders = {kind: save_kind(tmp_path / f"{kind} base", kind)[0] for kind in cases}
    configs = {
        kind: config_of(folders[kind], ranks=2, **cases[kind]).model_dump(mode="json") for kind in cases
    }
    (tmp_path / "cases.json").write_text(json.dumps(configs))
    run_ranks("tests.trainer.distributed.rank_process", tmp_path, 2, "cpu")
    for kind, trainer in cases.items():
        with subtests.test(kind):
            single = tmp_path / f"{kind} alone"
            expected = train(config_of(folders[kind], **trainer), World(CPU), single, 2)
            actual = json.loads((tmp_path / f"{kind}.json").read_text())[:2]
            assert actual == [pytest.approx(line, rel=1e-3, abs=1e-4) for line in expected]
            saved = [checkpoint_path(run, 2) for run in (tmp_path / kind, single)]
            torch.testing.assert_close(*map(tensors_in, saved), rtol=0, atol=1e-3)
            if not trainer:
                assert len({(folder / "config.json").read_text() for folder in saved}) == 1


def test_a_stored_adapter_of_format_4_resumes(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/samples/adapter-4.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert read_state(checkpoint_path(tmp_path / "run", 1))["format"] == 4
    (metrics,) = train(make_adapter.CONFIG, World(CPU), tmp_path / "run", 2)
    expected = json.loads((tmp_path / "second-step.json").read_text())
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


RELEASE_REPLAYS = """
import json, pathlib, sys
import trainer.replay
from envlib.config import RunConfig
print(trainer.replay.__file__)
for run, values in json.loads(sys.argv[1]).items():
    trainer.replay.replay(RunConfig(**values), pathlib.Path("dump.jsonl"), pathlib.Path(run), None)
"""


def test_the_releases_multimodal_checkpoints_and_adapters_resume_and_export(
    tmp_path, monkeypatch, subtests, caplog
):
    monkeypatch.setenv("PYTHONPATH", str(released.extract(tmp_path / "release")))
    rows = [
        {"tokens": [[5, 6, 7 + n], [5, 6, 20]], "masks": [[-100, 6, 7 + n], [-100, 6, 20]]} for n in range(4)
    ]
    (dump := tmp_path / "dump.jsonl").write_text(
        "".join(json.dumps(r | {"scores": [0, 1]}) + "\n" for r in rows)
    )
    runs = {
        f"{kind}-{rank}": config_of(save_family(tmp_path / kind, kind), lora_rank=rank, steps=1)
        for kind in ("qwen3_5", "gemma3")
        for rank in (0, 4)
    }
    values = {run: config.model_dump(exclude_unset=True) for run, config in runs.items()}
    status, output = finished(sys.executable, "-c", RELEASE_REPLAYS, json.dumps(values), cwd=tmp_path)
    assert (status, "release/trainer" in output) == (0, True), output
    for name, config in runs.items():
        with subtests.test(name):
            run, base, rank = tmp_path / name, tmp_path / config.model, config.trainer.lora_rank
            saved = logits_of(build_learner(config, World(CPU), checkpoint_path(run, 1)).model)
            assert (saved - logits_of(stock_model(base))).abs().max() > 0.05
            replay(config_of(config.model, lora_rank=rank, steps=2), dump, run, None)
            for step in (2, 1):
                export(run, merged := run / f"merged-{step}", step, True, "float32")
                assert_has_the_bases_architecture(merged, base)
            assert_close(logits_of(stock_model(merged)), saved)
            if rank:
                export(run, run / "adapter", 1, False, "float32")
                assert_peft_applies_all_of(run / "adapter", base, saved)
    moved, run = (tmp_path / "qwen3_5").rename(tmp_path / "elsewhere"), tmp_path / "qwen3_5-0"
    export(run, run / "partial", 1, False, "float32")
    assert "the export lacks its other parts" in caplog.text
    export(run, run / "whole", 1, False, "float32", base=str(moved))
    assert_has_the_bases_architecture(run / "whole", moved)


@pytest.mark.parametrize(
    ("kind", "trainer", "on_cpu", "copied"),
    [
        ("plain", {}, True, False),
        ("fp8", LORA, False, False),
        ("fp8", LORA, True, True),
        ("fp8 multimodal", {}, False, True),
        ("nf4", LORA, False, True),
        ("plain", QLORA, False, True),
        ("adapter", LORA, False, True),
    ],
)
def test_vllm_gets_a_plain_copy_of_a_model_that_it_cannot_train_from(tmp_path, kind, trainer, on_cpu, copied):
    folder, _ = save_kind(tmp_path, kind)
    config = config_of(folder, **trainer)
    served = served_folder(config, tmp_path / "run", on_cpu, "float32")
    assert (str(served) != folder) == copied
    assert ("--language-model-only" in vllm_flags(config, 0, 1, on_cpu, folder=served)) == (
        "multimodal" in kind
    )
    if copied:
        expected = logits_of(load_model(folder, CPU, torch.float32, trainer == QLORA))
        assert_close(logits_of(stock_model(served)), expected)
        assert "quantization_config" not in (served / "config.json").read_text()
        assert load_tokenizer(str(served)).chat_template
        (served / "kept").touch()
        assert (served_folder(config, tmp_path / "run", on_cpu, "float32") / "kept").exists()
        other = config_of(save_family(tmp_path / "other", "qwen3"), **QLORA)
        served_folder(other, tmp_path / "run", on_cpu, "float32")
        assert not served.exists()


def test_a_running_vllm_that_cannot_take_this_models_full_weights_is_refused_untouched(tmp_path):
    quantized, gpt_oss = save_kind(tmp_path, "fp8")[0], save_family(tmp_path / "gpt_oss", "gpt_oss")
    for folder, message in [
        (quantized, "quantized with fp8, so it cannot"),
        (gpt_oss, "--worker-extension-cls"),
    ]:
        with embedded(folder) as real, proxy(real, NewestVllm()) as url:
            with pytest.raises(DistaffError, match=message):
                publishing([url], folder, tmp_path)[1].publish(0)
            publisher = publishing([url], folder, tmp_path, trainer=LORA)[1]
            assert publisher.publish(0)["inference/probe_gap"] < 1e-4


@pytest.mark.parametrize(
    ("kind", "message"), [("qwen3_5", "--language-model-only$"), ("gpt_oss", "old experts")]
)
def test_nccl_is_refused_where_vllm_would_not_get_every_weight(tmp_path, kind, message):
    folder, vllm = save_family(tmp_path, kind), NewestVllm(weight_transfer_config={"backend": "nccl"})
    vllm.config["model_config"]["multimodal_config"] = {"language_model_only": False}
    with embedded(folder) as real, proxy(real, vllm) as url:
        config = RunConfig(model=folder, inference={"urls": [url], "transfer": "nccl"})
        (server,) = ServerGroup(config).all
        server.describe()
        with pytest.raises(DistaffError, match=message):
            check_settings(server, config, load_model(folder, CPU, torch.float32), load_tokenizer(folder))
