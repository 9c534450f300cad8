"""Prints `config.md` from the config classes. `make docs` saves it, and a test keeps it current."""

import json

from pydantic import BaseModel

from environments.longproc import LongProcConfig
from environments.memagent import MemAgentConfig
from environments.punchline import PunchlineConfig
from envlib import config

HEAD = """# Config reference

<!-- Written by `make docs`. To change it, edit the fields' descriptions. -->

One YAML file describes a run. `distaff run` and `distaff train` take it as `CONFIG` and override it with
`--set KEY=VALUE`; with several environments, number them, as in `env.0.data`. An environment's commands take
it as `--config`, and override it with `--env.KEY VALUE`, `--openai.KEY VALUE` and `--seed N`.

`CONFIG` may also name a [shipped recipe](../configs), such as `demo`. Paths are relative to the working
directory, but an environment's file is looked for beside the config first. An unknown or repeated key is
refused. A config may have 1 MiB and 100,000 values, nested 16 deep.
"""


def table(title: str, prefix: str, section: type[BaseModel], base: type[BaseModel] = config.Section) -> str:
    lines = [f"## {title}", "", "| key | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        inherited = name in base.model_fields and base.model_fields[name].description == field.description
        if field.description and not inherited:
            shown = json.dumps(field.default).strip('"')
            default = "" if field.default in (None, [], {}) else f"`{shown}`"
            lines.append(f"| `{prefix}{name}` | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    tables = [
        table("The run", "", config.RunConfig),
        table("Trainer", "trainer.", config.TrainerConfig),
        table("Inference servers", "inference.", config.InferenceConfig),
        table("Rollout API", "api.", config.ApiConfig),
        table("wandb", "wandb.", config.WandbConfig),
        table("Every environment", "env.", config.BaseEnvConfig),
        table("MemAgent", "env.", MemAgentConfig, base=config.BaseEnvConfig),
        table("LongProc", "env.", LongProcConfig, base=config.BaseEnvConfig),
        table("Punchline", "env.", PunchlineConfig, base=config.BaseEnvConfig),
        table("Reaching the server", "openai.", config.APIServerConfig),
    ]
    print("\n".join([HEAD, *tables]), end="")
