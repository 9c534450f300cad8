"""The `distaff` command. Each subcommand imports what it needs, so that `--help` and errors are quick."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import math
import os
from pathlib import Path

from envlib.config import API_PORT, INFERENCE_PORT, ApiConfig, ServerConfig
from envlib.errors import DistaffError, command
from envlib.settings import Model, load_config, validate
from trainer.seat import Seat

BY_HAND_DIR = Path("runs/manual")


def main() -> None:
    args = _parser().parse_args()
    with command():
        if args.command != "api" and importlib.util.find_spec("torch") is None:
            raise DistaffError(
                f"`distaff {args.command}` needs torch. Install Distaff with its [train] extra"
            )
        args.action(args)


def _run(args: argparse.Namespace) -> None:
    from launcher.run import run

    run(args.config, args.set, args.run_dir)


def _api(args: argparse.Namespace) -> None:
    from server.api import serve_api

    serve_api(_from_flags(ApiConfig, args), args.run_dir)


def _infer(args: argparse.Namespace) -> None:
    from launcher.roles import run_inference

    run_inference(args.model, _from_flags(ServerConfig, args), args.enable_return_routed_experts)


def _from_flags(section: type[Model], args: argparse.Namespace) -> Model:
    given = {key: value for key in section.model_fields if (value := getattr(args, key, None))}
    return validate(section, given, "--")


def _train(args: argparse.Namespace) -> None:
    from launcher.roles import run_trainer

    seat = Seat.from_torchrun()
    overrides = [*args.set, f"trainer.ranks={os.environ['WORLD_SIZE']}"] if seat else args.set
    run_trainer(load_config(args.config, overrides), args.run_dir, supervised=False, seat=seat)


def _doctor(args: argparse.Namespace) -> None:
    from launcher.doctor import doctor
    from launcher.environments import load_with_env_files

    doctor(load_with_env_files(args.config, args.set), args.gpu_gib, args.tokens and math.ceil(args.tokens))


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 2**30:
            return float(text)
    raise argparse.ArgumentTypeError("must be a number above 0")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distaff", description="Reinforcement learning for language models."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("distaff"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, action: object, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(action=action)
        return sub

    run = add("run", _run, "run the whole loop; the same command resumes it")
    api = add("api", _api, "run the rollout API alone")
    infer = add("infer", _infer, "run the embedded inference server alone")
    train = add("train", _train, "run the trainer alone")
    doctor = add("doctor", _doctor, "estimate a run's memory before it starts")
    for sub in (run, train, doctor):
        sub.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped recipe such as demo")
        sub.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key"
        )
    for sub, default in [(run, "runs/<config's name>"), (train, "the rollout API's")]:
        sub.add_argument("--run-dir", type=Path, metavar="DIR", help=f"default: {default}")
    doctor.add_argument(
        "--gpu-gib", type=_positive, metavar="N", help="for GPUs of this size, not this machine"
    )
    doctor.add_argument(
        "--tokens",
        type=_positive,
        metavar="N",
        help="the longest prompt with its reply; default: the context",
    )
    api.add_argument("--port", metavar="P", help=f"default: {API_PORT}")
    api.add_argument(
        "--run-dir", type=Path, default=BY_HAND_DIR, metavar="DIR", help=f"default: {BY_HAND_DIR}"
    )
    infer.add_argument("--model", required=True, metavar="M", help="a Hugging Face name, or a folder")
    infer.add_argument("--port", metavar="P", help=f"default: {INFERENCE_PORT}")
    for sub, fields in [(api, ApiConfig.model_fields), (infer, ServerConfig.model_fields)]:
        for key, field in fields.items():
            if key not in ("port", "url"):
                sub.add_argument(f"--{key.replace('_', '-')}", metavar="V", help=field.description)
    infer.add_argument(
        "--enable-return-routed-experts", action="store_true", help="For trainer.routing_replay."
    )
    return parser
