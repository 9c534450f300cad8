"""`make gpu`: the small mode passes, each check catches a broken trainer, and failures are isolated."""

import importlib.metadata
import json
import shutil
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from distaff import cli
from envlib.storage.run_dir import checkpoint_path
from modellib.moe_routers import Routers
from tests.support import ROOT, finished, wait_until
from trainer import learner
from trainer.batching import collate
from trainer.distributed import streaming
from trainer.model import chunked_backward, logprobs, tree_attention, tree_recurrence
from trainer.weight_sync.publisher import Publisher

sys.path.append(str(ROOT / "benchmarks"))

from gpu_check import machine
from gpu_check.batches import Workload
from gpu_check.catalog import CHECKS
from gpu_check.checks import (
    architectures,
    fsdp,
    gradients,
    lora,
    marked_tests,
    routing,
    speed,
    weight_update,
    whole_run,
)
from gpu_check.comparison import reference_gradient
from gpu_check.context import Check, Context, Failed, NotJudged, Options, Result, Skipped
from gpu_check.models import TINY, random_model
from gpu_check.report import summary
from gpu_check.runner import Runner

PACKAGES = ["benchmarks", "configs", "environments", "envlib", "distaff", "modellib", "server", "trainer"]


@pytest.fixture
def options(tmp_path):
    return Options(small=True, server="embedded", scratch=tmp_path, logs=tmp_path)


@pytest.fixture
def context(options, monkeypatch):
    """A context for running checks in this process, uncompiled. The small mode's test covers compilation."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return Context(options, lambda name, value: None)


def test_the_small_mode_passes_from_a_copy_of_the_tree_with_no_virtual_environment(tmp_path):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("tests", ".venv-trl"):
        (tmp_path / name).symlink_to(ROOT / name)
    arguments = [f"PYTHON={sys.executable}", "ARGS=--small --server embedded --seconds 2000"]
    status, output = finished("make", "--no-print-directory", "gpu", *arguments, cwd=tmp_path)
    assert status == 0, output
    report = json.loads(output.splitlines()[-1])
    expected = {check.name: "measured" if check.timed else "passed" for check in CHECKS}
    expected["gpu_tests"] = "skipped"
    if not (ROOT / ".venv-trl/.ready").exists():
        expected["versus_trl"] = "skipped"
    assert {name: check["result"] for name, check in report["checks"].items()} == expected
    assert (report["card"], report["ok"], (tmp_path / ".venv").exists()) == ("CPU", True, False)
    assert 0 < report["checks"]["tree_gradient"]["figures"]["fp32_tree_error"] < 1e-4
    assert all(f"{result.upper():<9}{name} (" in output for name, result in expected.items())


def test_with_no_gpu_nothing_passes_and_the_small_mode_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, output = finished(sys.executable, ROOT / "benchmarks/gpu.py", cwd=tmp_path)
    report = json.loads(output.splitlines()[-1])
    assert (status, report["ok"], "--small" in output) == (1, False, True)
    assert {check["result"] for check in report["checks"].values()} == {"not_run"}


def test_the_version_needs_no_package_metadata(monkeypatch, capsys):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    installed = importlib.metadata.version("distaff")
    monkeypatch.setattr(importlib.metadata, "version", absent)
    monkeypatch.setattr(sys, "argv", ["distaff", "--version"])
    with pytest.raises(SystemExit):
        cli.main()
    assert capsys.readouterr().out == f"{installed}\n"


def test_the_marked_tests_that_the_check_names_exist():
    sources = [(ROOT / "tests" / name).read_text() for name in marked_tests.FILES]
    assert all("mark.gpu" in source for source in sources)
    assert any(f"def {marked_tests.ALREADY_COVERED}" in source for source in sources)


def faulty(name, function, seconds=60, timed=False):
    return Check(name, f"tests.benchmarks.faulty_checks:{function}", seconds, timed)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("timed", [False, True])
def test_an_exception_a_crash_or_a_hang_costs_only_its_own_check(options, timed):
    checks = [faulty(name, name, timed=timed) for name in ("misses", "raises", "passes", "crashes", "skips")]
    checks += [faulty("hangs", "hangs", 4, timed), faulty("last", "passes", timed=timed)]
    shown = []
    with Runner(options, 540) as runner:
        results = {result.name: result for result in runner.run_all(checks, shown.append)}
    assert {name: (result.status, result.reason) for name, result in results.items()} == {
        "misses": ("failed", "the error is too large"),
        "raises": ("failed", "RuntimeError: CUDA error: an illegal memory access was encountered"),
        "passes": ("passed", ""),
        "crashes": ("failed", "its process was killed by SIGSEGV"),
        "skips": ("skipped", "it needs two GPUs"),
        "hangs": ("failed", "it had not ended after 4 s"),
        "last": ("passed", ""),
    }
    assert len(shown) == len(checks)
    assert all(f"in {name}" in results[name].log_tail for name in ("raises", "crashes", "hangs"))
    assert results["raises"].figures["process"] != results["last"].figures["process"]
    wait_until(lambda: has_ended(results["hangs"].figures["child"]), 30)
    report = summary(Result("machine", "passed"), list(results.values()), options, 0)
    assert not json.loads(json.dumps(report, allow_nan=False))["ok"]


def test_at_the_overall_limit_the_rest_is_reported_as_not_run(options):
    checks = [faulty("first", "passes", timed=True), faulty("hangs", "hangs"), faulty("quick", "passes")]
    with Runner(options, 4) as runner:
        results = runner.run_all(checks, lambda result: None)
    assert [(result.status, result.reason) for result in results] == [
        ("not_run", "the overall time limit came before its turn"),  # it needs the GPU to itself
        ("not_run", "the overall time limit came before its end"),
        ("passed", ""),
    ]
    assert not summary(Result("machine", "passed"), results, options, 0)["ok"]


@pytest.mark.parametrize("check", [gradients.eager, gradients.compiled_bf16, fsdp.one_rank])
def test_wrong_positions_in_the_tree_fail_the_gradient_checks(context, monkeypatch, check):
    build_tree = collate.build_tree

    def stretched(samples):
        tree = build_tree(samples)
        return replace(tree, depths=2 * tree.depths)

    monkeypatch.setattr(collate, "build_tree", stretched)
    with pytest.raises(Failed, match=r"bf16\w*_error is"):
        check(context)


def test_a_recovery_that_keeps_the_failed_attempts_gradient_fails(context, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", lambda optimizer: None)
    with pytest.raises(Failed, match="the step's gradient has the wrong norm"):
        fsdp.one_rank(context)


def test_a_checkpoint_that_loses_precision_fails(context, monkeypatch):
    write = streaming._Writer.write
    monkeypatch.setattr(streaming._Writer, "write", lambda self, chunk: write(self, chunk.bfloat16().float()))
    with pytest.raises(Failed, match=r"the saved weights.*the loaded optimizer state"):
        fsdp.one_rank(context)


def test_a_trainer_that_falls_back_to_padding_fails(context, monkeypatch):
    monkeypatch.setattr(logprobs, "enable_packed_attention", lambda model: "its attention cannot be replaced")
    with pytest.raises(Failed, match="the prefix tree was not used"):
        gradients.eager(context)


def test_a_trainer_that_compiles_nothing_fails(context):
    with pytest.raises(Failed, match="nothing was compiled"):
        gradients.compiled_fp32(context)


def test_chunks_that_lose_the_gradient_of_earlier_keys_fail(context, monkeypatch):
    monkeypatch.setattr(
        chunked_backward.KVBuffer,
        "accumulate_grad",
        lambda _, gradient, span: gradient[:, :, span.start : span.stop],
    )
    with pytest.raises(Failed, match="fp32_error is"):
        gradients.chunked(context)


@pytest.mark.parametrize("check", [architectures.linear_attention, architectures.mamba])
def test_chunks_that_lose_the_gradient_of_earlier_states_fail(context, monkeypatch, check):
    lossy = staticmethod(lambda ctx, gradient: (gradient, None, None))
    monkeypatch.setattr(tree_recurrence._WithCarriedGradient, "backward", lossy)
    with pytest.raises(Failed, match="fp32_error is"):
        check(context)


@pytest.mark.parametrize("check", [architectures.sinks, architectures.soft_caps])
def test_a_tree_that_uses_the_plain_softmax_fails(context, monkeypatch, check):
    attend = tree_attention.attend_last
    monkeypatch.setattr(tree_attention, "attend_last", lambda *args: attend(*args[:5]))
    with pytest.raises(Failed, match=r"fp32_error is|sinks'.* lack a gradient"):
        check(context)


def test_routed_experts_that_are_not_replayed_fail(context, monkeypatch):
    forcing = Routers.forcing
    monkeypatch.setattr(Routers, "forcing", lambda routers, experts: forcing(routers, None))
    with pytest.raises(Failed, match=r"fp32_error is.*bf16_error is"):
        routing.replay(context)


def test_a_reference_that_keeps_its_adapter_on_fails(context, monkeypatch):
    monkeypatch.setattr(learner, "adapter_off", lambda model: torch.no_grad())
    with pytest.raises(Failed, match=r"fp32_error is.*bf16_error is"):
        lora.adapter_gradient(context)


def test_a_weight_update_that_sends_nothing_fails(context, monkeypatch):
    publish = Publisher.publish
    monkeypatch.setattr(Publisher, "publish", lambda self, version: version or publish(self, version))
    with pytest.raises(Failed, match="did not follow the trainer's"):
        weight_update.measure(context)


def test_a_run_that_resumes_from_its_starting_weights_fails(context, tmp_path):
    shifts = {tmp_path / "model": 0, checkpoint_path(tmp_path, 2): 0.03, checkpoint_path(tmp_path, 3): 0.01}
    for folder, shift in shifts.items():
        model = random_model(context, TINY)
        model.lm_head.weight.data += shift
        model.save_pretrained(folder)
    with pytest.raises(Failed, match="did not continue from the checkpoint"):
        whole_run.check_weights(context, tmp_path / "model", tmp_path)


def test_speed_is_judged_only_on_the_gpu_that_the_targets_are_for(context, monkeypatch):
    def timed_on(name):
        monkeypatch.setattr(machine, "gpu_of", lambda context: machine.Gpu(name, 79))
        speed.utilization(context)

    with pytest.raises(Failed, match="the target is 45% of the bf16 peak"):
        timed_on("NVIDIA H100 80GB HBM3")
    with pytest.raises(NotJudged):
        timed_on("NVIDIA A100-SXM4-80GB")
    monkeypatch.setattr(speed, "TARGET_MFU", 0)
    timed_on("NVIDIA H100 PCIe")
    monkeypatch.setattr(machine, "gpu_of", lambda context: machine.Gpu("NVIDIA H100 MIG 3g.40gb", 39))
    with pytest.raises(Skipped, match="80 GB"):
        speed.utilization(replace(context, options=replace(context.options, small=False)))


def test_model_flops_equal_torchs_count_less_the_masked_and_untrained_part(context):
    batch = Workload(0, 640, (640, 640)).batch(
        context
    )  # 8 samples of 39 input tokens, of which 20 are trained
    with FlopCounterMode(display=False) as counter:
        reference_gradient(random_model(context, TINY, attn_implementation="eager"), batch)
    heads = TINY["num_hidden_layers"] * TINY["num_attention_heads"] * TINY["head_dim"]
    masked, untrained = 2 * heads * 39 * 38 / 2, 19 * TINY["hidden_size"] * TINY["vocab_size"]
    expected = counter.get_total_flops() - 6 * 8 * (masked + untrained)
    assert speed.model_flops(TINY, batch) == pytest.approx(expected, rel=1e-3)
