"""Logging to wandb. The trainer also logs the environments' metrics, so all are in one wandb run."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from envlib.config import RunConfig
from envlib.runtime.errors import first_line
from envlib.storage.files import write_text
from envlib.types.group import ScoredDataGroup

log = logging.getLogger("distaff")

COLUMNS = ["step", "environment", "task", "episode", "reward", "prompt", "reply"]
TABLE_ROWS, CELL_CHARACTERS = 32, 4000
INIT_SECONDS = 30


class WandbLogger:
    """Sends metrics and tables of rollouts to wandb. No method raises, so wandb cannot stop training."""

    def __init__(self, run_dir: Path, config: RunConfig) -> None:
        self._run: Any = None
        self._table_every, self._warned = config.wandb.table_every, False
        if config.wandb.project:
            advice = "It needs the [wandb] extra, and `wandb login` or WANDB_MODE=offline"
            with self._logging_errors(f"did not start. {advice}"):
                self._run = _start(run_dir, config)

    def log(self, step: int, metrics: dict[str, float], groups: Sequence[ScoredDataGroup]) -> None:
        if self._run:
            with self._logging_errors(f"could not log step {step}"):
                due = groups and self._table_every and (step - 1) % self._table_every == 0
                self._run.log({"step": step, **metrics} | ({"rollouts": _table(step, groups)} if due else {}))

    def close(self) -> None:
        if self._run:
            with self._logging_errors("did not finish"):
                self._run.finish()

    @contextmanager
    def _logging_errors(self, failure: str) -> Iterator[None]:
        """Log an error instead of raising it. Only the first error is a warning."""
        try:
            yield
        except Exception as error:
            level, self._warned = logging.INFO if self._warned else logging.WARNING, True
            message = "wandb %s (%s). Training continues, and metrics.jsonl has all metrics"
            log.log(level, message, failure, first_line(error))


def _start(run_dir: Path, config: RunConfig) -> Any:
    import wandb

    # A resumed run continues under the same wandb id.
    id_file = run_dir / "wandb_id"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:16])
    run = wandb.init(
        project=config.wandb.project,
        name=config.wandb.name or run_dir.resolve().name,
        id=id_file.read_text(encoding="utf-8").strip(),
        resume="allow",
        dir=run_dir,
        config=config.public_values(),
        settings=wandb.Settings(init_timeout=INIT_SECONDS, login_timeout=INIT_SECONDS),
    )
    run.define_metric("*", step_metric="step")
    return run


def _table(step: int, groups: Sequence[ScoredDataGroup]) -> Any:
    """Build a table with the last prompt and completion of each episode."""
    import wandb

    rows = []
    for group in groups:
        last_chats = dict(zip(group.episode_indices(), group.messages or [], strict=False))
        for episode, reward in group.rewards().items():
            chat = messages if isinstance(messages := last_chats.get(episode), list) else []
            texts = ["", "", *(str(turn.get("content") if isinstance(turn, dict) else turn) for turn in chat)]
            prompt, completion = (text[-CELL_CHARACTERS:] for text in texts[-2:])
            rows.append([step, group.env, group.key, episode, reward, prompt, completion])
    return wandb.Table(columns=list(COLUMNS), data=rows[:TABLE_ROWS])
