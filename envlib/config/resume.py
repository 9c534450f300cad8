"""Which settings may change when a run is resumed, and how a run's saved config is read."""

from pathlib import Path, PurePath
from typing import Any

from envlib.config.environment import BaseEnvConfig, code_keys, mutable_keys
from envlib.config.loading import find_config
from envlib.config.run import RunConfig
from envlib.data.fingerprints.digests import file_digest
from envlib.runtime.model_fingerprints import folder_fingerprints, json_digest, model_fingerprints
from envlib.runtime.pretrained import model_folder
from envlib.runtime.user_code.sources import file_of
from envlib.storage.changes import Inputs, SettingRule, Severity
from envlib.storage.history import History, run_settings
from envlib.storage.moves import relocated
from envlib.storage.run_dir import CONFIG, HISTORY, STORE


def run_inputs(config: RunConfig) -> Inputs:
    """Return what the trainer's results depend on. The model is also the KL reference and LoRA's base."""
    fingerprints = folder_fingerprints(model_folder(config.required_model()))
    settings = run_settings(config.model_dump(mode="json"))
    inputs = Inputs(
        settings=settings, contents={"model": json_digest(fingerprints)}, fingerprints=fingerprints
    )
    inputs.settings["teacher.served"] = bool(config.teacher.base_url)
    if teacher := config.teacher.local_model:
        digest = json_digest(model_fingerprints(model_folder(teacher)))
        inputs.contents["teacher.model"] = inputs.fingerprints["the teacher's weights"] = digest
    for path in config.trainer.user_functions().values():
        if (file := file_of(path.rpartition(":")[0])) and file.is_file():
            inputs.code[str(file)] = file_digest(file)
    return inputs


def run_rule(config: RunConfig, trained: bool) -> SettingRule:
    """Return the rule for the settings outside `env`. `trained` says whether the run has a checkpoint.

    The objective is fixed once it has shaped the weights. The optimizer's hyperparameters, the batch size,
    and whatever only affects speed or memory are free.
    """
    trainer = config.trainer
    objective = {"algorithm", "aggregation", "clip_low", "clip_high", "kl_coef", "loss", "advantage"}
    objective |= {"importance_sampling", "importance_low", "importance_high", "turn_discount"}
    objective |= {"aggregation_constant"} if trainer.aggregation == "constant" else set()
    objective |= {"kl_estimator"} if trainer.kl_coef else set()
    fixed = {"model", "seed", "inference.kv_window"} | {f"trainer.{key}" for key in objective if trained}
    fixed |= {f"teacher.{key}" for key in ("model", "served", "coef", "reward_coef") if trained}
    fixed |= {"inference.kv_sinks"} if config.inference.kv_window else set()

    def rule(key: str, was: Any, now: Any) -> Severity:
        if key == "env":  # the rollout store would wait for the tasks of an environment that is gone
            return "refused" if set(was) <= set(now) else "impossible"
        if (
            key in ("trainer.loss", "trainer.advantage")
            and PurePath(was or "").name == PurePath(now or "").name
        ):
            return "free"  # the file has moved. If its contents differ, that counts as an edit of the code
        if key.startswith("env."):  # another file of the same name counts as an edit of the code
            return "free" if PurePath(was).name == PurePath(now).name else "refused"
        if key == "trainer.lora_rank" or (key.startswith("trainer.lora_") and trainer.lora_rank):
            reordered = isinstance(now, list) and sorted(was) == sorted(now)
            return "free" if reordered else "impossible" if trained else "refused"
        if key == "trainer.load_in_4bit":  # the adapter was trained on the rounded weights, or without them
            return "impossible" if trained else "refused"
        if key == "trainer.optimizer" and trained and "adamw" in (was, now):  # 8-bit and 32-bit state
            return "impossible"
        return "refused" if key in fixed else "free"

    return rule


def env_rule(config: BaseEnvConfig) -> SettingRule:
    """Return the rule for an environment's settings."""
    free = {f"env.{key}" for key in mutable_keys(config)}
    code = {f"env.{key}" for key in code_keys(type(config))}

    def file_names(value: Any) -> list[str]:
        return [PurePath(spec or "").name for spec in (value if isinstance(value, list) else [value])]

    def rule(key: str, was: Any, now: Any) -> Severity:
        if key in code and file_names(was) == file_names(now):
            return "free"  # the files have moved. If their contents differ, that counts as an edit
        # `distaff run` names the model's tokenizer, which an environment that is started by hand implies.
        implied = key == "env.tokenizer_name" and None in (was, now)
        return "free" if key in free or implied else "refused"

    return rule


def follow_moves(name: str | None, values: dict[str, Any]) -> dict[str, Any]:
    """If the config `name` is a run's saved one, update the paths in its values that moved with the run."""
    if not name or not is_saved_config(path := find_config(name)):
        return values
    moved: dict[str, Any] = relocated(values, path.parent, History.read(path.parent).run_dir)
    return moved


def is_saved_config(path: Path) -> bool:
    """Whether a file is the `config.yaml` of a run directory."""
    return path.name == CONFIG and any(path.with_name(name).exists() for name in (HISTORY, STORE))
