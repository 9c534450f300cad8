"""The `distaff` command. Subcommands import their modules lazily, so that `--help` and errors are fast."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import math
import os
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

from envlib.config import API_PORT, INFERENCE_PORT, ApiConfig, ServerConfig
from envlib.config.loading import Model, validate
from envlib.runtime.arguments import ArgumentParser
from envlib.runtime.errors import DistaffError, command
from envlib.runtime.heartbeat import exit_when_stalled
from envlib.runtime.imports import heavy_imports
from envlib.storage.changes import ALLOW_FLAG
from trainer.distributed.rank_info import RankInfo

ROOT = Path(__file__).resolve().parent.parent
MANUAL_RUN_DIR = Path("runs/manual")
WITHOUT_TORCH = ("api", "new", "view", "convert")


def main() -> None:
    args = _parser().parse_args()
    with command():
        if args.command not in WITHOUT_TORCH and importlib.util.find_spec("torch") is None:
            raise DistaffError(
                f"`distaff {args.command}` needs torch. Install Distaff with its [train] extra"
            )
        args.action(args)


def _version() -> str:
    """Return the installed version, or the one in pyproject.toml for a source tree that is not installed."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("distaff")
    with contextlib.suppress(FileNotFoundError):
        return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    return "unknown"


def _run(args: argparse.Namespace) -> None:
    from distaff.launcher.run import run

    run(args.config, args.set, args.run_dir, args.allow_changes, args.start_from)


def _sft(args: argparse.Namespace) -> None:
    from distaff.launcher.sft import sft

    rank_info, overrides = _under_torchrun(args)
    sft(
        args.config,
        overrides,
        args.data,
        args.eval_data,
        args.run_dir,
        args.allow_changes,
        args.start_from,
        rank_info,
    )


def _under_torchrun(args: argparse.Namespace) -> tuple[RankInfo | None, list[str]]:
    """Return this process's rank if `torchrun` started it, and the overrides with its number of ranks."""
    rank_info = RankInfo.from_torchrun()
    return rank_info, [*args.set, f"trainer.ranks={os.environ['WORLD_SIZE']}"] if rank_info else args.set


def _eval(args: argparse.Namespace) -> None:
    from distaff.evaluate import evaluate

    evaluate(args.run_dir, args.step, args.set)


def _api(args: argparse.Namespace) -> None:
    from server.rollouts.api import serve_api

    serve_api(_from_flags(ApiConfig, args), args.run_dir)


def _infer(args: argparse.Namespace) -> None:
    from distaff.launcher.entrypoints import run_inference

    run_inference(
        args.model, _from_flags(ServerConfig, args), args.enable_return_routed_experts, args.load_in_4bit
    )


def _from_flags(section: type[Model], args: argparse.Namespace) -> Model:
    """Build a config section from the flags that are named after its keys."""
    values = {key: value for key in section.model_fields if (value := getattr(args, key, None))}
    return validate(section, values, "--")


def _train(args: argparse.Namespace) -> None:
    from distaff.environments import load_with_env_files
    from distaff.launcher.entrypoints import run_trainer

    rank_info, overrides = _under_torchrun(args)
    config = load_with_env_files(args.config, overrides)
    with exit_when_stalled(config.stall_timeout):
        if args.replay:
            from trainer.offline import replay

            run_dir = args.run_dir or Path("runs", f"{args.replay.stem}-replay")
            replay(config, args.replay, run_dir, rank_info, args.allow_changes)
        else:
            run_trainer(config, args.run_dir, False, rank_info, args.allow_changes)


def _new(args: argparse.Namespace) -> None:
    from distaff.new import new

    new(args.name)


def _view(args: argparse.Namespace) -> None:
    from server.viewer.app import view

    has_screen = sys.platform == "darwin" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
    (path, *others), port = args.paths, _from_flags(ApiConfig, args).port
    view(path, port, args.tokenizer, has_screen and not args.no_browser, others)


def _export(args: argparse.Namespace) -> None:
    with heavy_imports():
        from distaff.export import export

    export(args.run_dir, args.out, args.step, args.merge, args.dtype, args.base)


def _convert(args: argparse.Namespace) -> None:
    from distaff.convert import convert

    convert(args.dump, args.out, args.to, args.min_reward)


def _doctor(args: argparse.Namespace) -> None:
    with heavy_imports():
        from distaff.doctor.command import doctor
    from distaff.environments import load_with_env_files

    config, tokens = load_with_env_files(args.config, args.set), args.tokens and math.ceil(args.tokens)
    doctor(config, args.gpu_gib, tokens, 0 if args.gpu_gib else args.groups)


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if not math.isnan(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError("must be a number")


def _step(text: str) -> int | str:
    with contextlib.suppress(ValueError):
        return "best" if text.lower() == "best" else int(text)
    raise argparse.ArgumentTypeError("must be the number of a step, or `best`")


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 2**30:
            return float(text)
    raise argparse.ArgumentTypeError("must be a number above 0")


def _add_set_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key"
    )


def _add_file_commands(add: Callable[[str, object, str], argparse.ArgumentParser]) -> None:
    """Add the subcommands that scaffold an environment or work on the results of a run."""
    add("new", _new, "write an environment, its config and its test").add_argument("name", metavar="NAME")
    view = add("view", _view, "browse or compare runs, or dumps of `process`, in a web page")
    view.add_argument("paths", type=Path, nargs="+", metavar="RUN_DIR")
    view.add_argument("--port", metavar="P", help="default: a free port")
    view.add_argument("--tokenizer", metavar="NAME", help="default: the tokenizer of the run's model")
    view.add_argument("--no-browser", action="store_true", help="only print the address")
    export = add("export", _export, "write a checkpoint as a Hugging Face model folder")
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    export.add_argument("out", type=Path, metavar="OUT")
    evaluate = add("eval", _eval, "evaluate a checkpoint on held-out tasks, and keep the episodes")
    evaluate.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    _add_set_flag(evaluate)
    for subparser in (export, evaluate):
        subparser.add_argument(
            "--step", type=_step, metavar="N", help="a step, or `best`; default: the latest"
        )
    export.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base model")
    export.add_argument("--base", metavar="M", help="the adapter's base model; default: the run's model")
    export.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="the dtype of a full model"
    )
    convert = add("convert", _convert, "turn a dump of `process` into SFT data or preference pairs")
    convert.add_argument("dump", type=Path, metavar="DUMP")
    convert.add_argument("out", type=Path, metavar="OUT")
    convert.add_argument("--to", choices=["sft", "preference"], required=True)
    convert.add_argument("--min-reward", type=_number, metavar="R", help="the minimum reward to train on")


def _parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(prog="distaff", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, action: object, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(action=action)
        return subparser

    run = add("run", _run, "start a training run, or resume it")
    sft = add("sft", _sft, "start supervised fine-tuning, or resume it")
    api = add("api", _api, "run only the rollout API")
    infer = add("infer", _infer, "run only the embedded inference server")
    train = add("train", _train, "run only the trainer")
    doctor = add("doctor", _doctor, "sample a few groups, and report what would prevent learning")
    for subparser in (run, sft, train, doctor):
        subparser.add_argument("config", metavar="CONFIG", help="a YAML file, or a recipe name such as demo")
        _add_set_flag(subparser)
    sft.add_argument("--data", required=True, metavar="FILE", help="rows of `messages`, in any data format")
    sft.add_argument("--eval-data", metavar="FILE", help="held-out rows, whose loss is logged as eval/loss")
    for subparser in (run, sft):
        subparser.add_argument(
            "--from", dest="start_from", metavar="RUN[:STEP]", help="start from another run's checkpoint"
        )
    default_dirs = {
        run: "runs/<config's name>",
        sft: "runs/<config's name>-sft",
        train: "the rollout API's directory",
    }
    for subparser, default in default_dirs.items():
        subparser.add_argument("--run-dir", type=Path, metavar="DIR", help=f"default: {default}")
        subparser.add_argument(
            ALLOW_FLAG, action="store_true", help="resume even if the data, model or algorithm has changed"
        )
    doctor.add_argument(
        "--gpu-gib", type=_positive_number, metavar="N", help="only estimate memory, for GPUs of N GiB"
    )
    doctor.add_argument(
        "--tokens", type=_positive_number, metavar="N", help="the longest sample; default: the context length"
    )
    doctor.add_argument(
        "--groups", type=int, default=8, metavar="N", help="groups to sample (default 8); 0 estimates memory"
    )
    train.add_argument("--replay", type=Path, metavar="DUMP", help="train offline on a dump of `process`")
    _add_file_commands(add)
    api.add_argument("--port", metavar="P", help=f"default: {API_PORT}")
    api.add_argument(
        "--run-dir", type=Path, default=MANUAL_RUN_DIR, metavar="DIR", help=f"default: {MANUAL_RUN_DIR}"
    )
    infer.add_argument("--model", required=True, metavar="M", help="a Hugging Face name, or a folder")
    infer.add_argument("--port", metavar="P", help=f"default: {INFERENCE_PORT}")
    for subparser, fields in [(api, ApiConfig.model_fields), (infer, ServerConfig.model_fields)]:
        for key, field in fields.items():
            if key not in ("port", "url"):
                subparser.add_argument(f"--{key.replace('_', '-')}", metavar="V", help=field.description)
    infer.add_argument(
        "--enable-return-routed-experts", action="store_true", help="Needed for trainer.routing_replay."
    )
    infer.add_argument("--load-in-4bit", action="store_true", help="Needed for trainer.load_in_4bit.")
    return parser


if __name__ == "__main__":
    # `python -m distaff.cli` runs a source tree that is not installed. The child processes of a run do not
    # import from the working directory, so the tree is added to their PYTHONPATH.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    main()
