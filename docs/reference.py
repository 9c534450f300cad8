"""Prints `config.md` from the config classes. `make docs` saves it, and a test checks that it is current."""

import json

from pydantic import BaseModel

from environments.dataset import DatasetConfig
from environments.longproc import LongProcConfig
from environments.memagent import MemAgentConfig
from environments.openenv import OpenEnvConfig
from environments.punchline import PunchlineConfig
from environments.reasoning_gym import ReasoningGymConfig
from environments.textarena import TextArenaConfig
from environments.verifiers import VerifiersConfig
from envlib import config

INTRODUCTION = """# Config reference

<!-- Written by `make docs`. To change it, edit the fields' descriptions. -->

One YAML file describes a run. `distaff run` and `distaff train` take it as `CONFIG` and override it with
`--set KEY=VALUE`. With several environments, select one by its index, as in `env.0.data`. An environment's
commands take the file as `--config`, and override it with `--env.KEY VALUE`, `--openai.KEY VALUE` and
`--seed N`.

`CONFIG` may also name a [shipped recipe](../configs), such as `demo`. Paths are relative to the working
directory, except that a file of code is first looked for next to the config. An unknown or repeated
key is an error. A config is limited to 1 MiB, 100,000 values and 16 levels of nesting. A list or a map in a
flag is read as YAML, with the same limits.
"""


def table(title: str, prefix: str, section: type[BaseModel], base: type[BaseModel] = config.Section) -> str:
    """Return the Markdown table of a section's keys, without those inherited unchanged from `base`."""
    lines = [f"## {title}", "", "| key | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        inherited = name in base.model_fields and base.model_fields[name].description == field.description
        if field.description and not inherited:
            default_text = json.dumps(field.default, default=str).strip('"')
            default = (
                "" if field.is_required() or field.default in (None, [], {}, "") else f"`{default_text}`"
            )
            lines.append(f"| `{prefix}{name}` | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    tables = [
        table("The run", "", config.RunConfig),
        table("Trainer", "trainer.", config.TrainerConfig),
        table("Teacher", "teacher.", config.TeacherConfig),
        table("Inference servers", "inference.", config.InferenceConfig),
        table("Rollout API", "api.", config.ApiConfig),
        table("wandb", "wandb.", config.WandbConfig),
        table("Every environment", "env.", config.BaseEnvConfig),
        table("Reward shaping", "env.shaping.", config.Shaping),
        table("MemAgent", "env.", MemAgentConfig, base=config.BaseEnvConfig),
        table("LongProc", "env.", LongProcConfig, base=config.BaseEnvConfig),
        table("Punchline", "env.", PunchlineConfig, base=config.BaseEnvConfig),
        table("Dataset", "env.", DatasetConfig, base=config.BaseEnvConfig),
        table("reasoning-gym", "env.", ReasoningGymConfig, base=config.BaseEnvConfig),
        table("TextArena", "env.", TextArenaConfig, base=config.BaseEnvConfig),
        table("verifiers", "env.", VerifiersConfig, base=config.BaseEnvConfig),
        table("OpenEnv", "env.", OpenEnvConfig, base=config.BaseEnvConfig),
        table("Reaching the server", "openai.", config.APIServerConfig),
    ]
    print("\n".join([INTRODUCTION, *tables]), end="")
