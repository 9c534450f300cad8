"""The entry point of each process of a run.

`distaff run` starts `python -P -m distaff.launcher.entrypoints ROLE ...` and writes one line of JSON to the
child's standard input. This keeps API keys off the command line. If the pipe closes, the child knows that the
launcher has died.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

from distaff.launcher.approval import Approval
from distaff.launcher.startup import reserve_for_embedded
from distaff.launcher.supervisor import CRASHED
from envlib.config import INFERENCE_PORT, RunConfig, ServerConfig
from envlib.runtime import heartbeat
from envlib.runtime.errors import Unreachable, command
from envlib.runtime.imports import heavy_imports
from envlib.runtime.pretrained import model_folder
from envlib.types.split_rule import RULE_VARIABLE
from trainer.distributed.rank_info import RankInfo
from trainer.weight_sync import shared_memory


def run_inference(
    model: str, config: ServerConfig, return_routed_experts: bool, load_in_4bit: bool = False
) -> None:
    """Run the embedded inference server. The port is bound first, so that a conflict is reported early."""
    from server.http.app import listen

    with listen(config.port or INFERENCE_PORT, config.host) as listener:
        model_folder(model)
        _enable_huge_pages()
        with heavy_imports():
            import transformers.modeling_utils  # noqa: F401 (otherwise imported later, with the model class)

            from server.inference.app import serve_inference

        serve_inference(model, config, return_routed_experts, listener, load_in_4bit)


def run_trainer(
    config: RunConfig,
    run_dir: Path | None,
    supervised: bool,
    rank_info: RankInfo | None,
    allow_changes: bool = False,
) -> None:
    """Run one trainer rank. `supervised` says whether the launcher restarts failed inference servers."""
    _enable_huge_pages()
    with heavy_imports():
        from trainer.loop import train

    train(config, run_dir, supervised, rank_info, allow_changes)


def run_supervised(config: RunConfig, run_dir: Path, rank_info: RankInfo) -> None:
    """Run one trainer rank of `distaff sft`."""
    _enable_huge_pages()
    with heavy_imports():
        from trainer.sft import train_supervised

    train_supervised(config, run_dir, rank_info)


def _enable_huge_pages() -> None:
    # Without huge pages for large tensors, a training step on a CPU spends much of its time in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _run_server(config: RunConfig, index: int, run_dir: Path) -> None:
    inference, port = config.inference, int(config.inference_urls[index].rpartition(":")[2])
    if inference.backend == "vllm":
        from distaff.launcher.vllm import run_vllm

        run_vllm(config, index, port, run_dir)
    else:
        # Several embedded servers share `device`, unless each is given a GPU.
        device = f"cuda:{inference.gpus[index]}" if inference.gpus else inference.device
        settings = inference.model_copy(update={"port": port, "device": device})
        if inference.colocate:  # there is no memory for the server to start during a training step
            _enable_huge_pages()
            reserve_for_embedded(device, config.inference_urls[index], config.wait_timeout)
        run_inference(
            config.required_model(), settings, config.trainer.routing_replay, config.trainer.load_in_4bit
        )


def _run_env(
    config: RunConfig, name: str, approval: Approval | None, status: heartbeat.StatusFile | None
) -> None:
    from distaff.environments import resolve_environments
    from envlib.commands.serve import serve
    from envlib.env.isolation.crashes import CrashGuard
    from envlib.env.runner import EnvRunner

    env = resolve_environments(config)[name]
    with heartbeat.idle():  # the trainer's `wait_timeout` limits the time that an environment takes to start
        runner = EnvRunner(env.cls(env.config, env.servers), config.seed, config.wait_timeout)
    if status:
        runner.episodes.crash_guard = CrashGuard(status, env.config.max_episodes)
    asyncio.run(serve(runner, report=partial(approval.report, name) if approval else None))


def _exit_with_launcher() -> None:
    """Block until the launcher's pipe closes, and then kill this process and its descendants."""
    os.read(sys.stdin.fileno(), 1)
    shared_memory.remove_own()  # no other process of the run will survive to clean up
    os.killpg(0, signal.SIGKILL)  # each child of the launcher leads its own process group


def _run_role(role: str, argument: str = "0", *, status: heartbeat.StatusFile | None = None) -> None:
    """Run one role. `argument` is the server index, the rank or the environment name."""
    payload = json.loads(sys.stdin.readline())
    config, run_dir = RunConfig.model_validate(payload["config"]), Path(payload["run_dir"])
    if os.getpgrp() == os.getpid():
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
    approval = Approval(Path(payload["approval"])) if "approval" in payload else None
    if approval and role in ("api", "train"):
        approval.wait(config.wait_timeout + config.stall_timeout)
    if role == "api":
        from server.rollouts.api import serve_api

        serve_api(config.api, run_dir)
    elif role == "infer":
        _run_server(config, int(argument), run_dir)
    elif role == "train":
        rank = int(argument)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        if config.inference.transfer != "nccl":  # with NCCL transfer, a server may be on another machine
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        rank_info = RankInfo(rank, rank, payload["init_method"])
        if payload.get("sft"):
            run_supervised(config, run_dir, rank_info)
        else:
            run_trainer(config, run_dir, payload["owns_servers"], rank_info)
    else:
        os.environ[RULE_VARIABLE] = payload.get("split", "")
        _run_env(config, argument, approval, status)


def _run_with_heartbeat(arguments: list[str]) -> None:
    """Run a role, and keep the launcher informed of its progress."""
    if (status := heartbeat.inherited_status_file()) is None:
        return _run_role(*arguments)
    try:
        with heartbeat.sampling(status.write_sample):
            _run_role(*arguments, status=status)
    except Unreachable:
        status.mark_gave_up()
        raise


if __name__ == "__main__":
    try:
        with command():
            _run_with_heartbeat(sys.argv[1:])
    except Exception as error:  # `command` has no explanation for this error, so a restart may help
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(CRASHED)
