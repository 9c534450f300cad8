"""The `process` command: write scored groups to a file, without a rollout API or a trainer."""

import asyncio
import logging
from collections import deque
from pathlib import Path

from envlib.commands import Command
from envlib.commands.page import MAX_GROUPS, write_page
from envlib.commands.resume import ALLOW_CHANGES, journal_split
from envlib.env.health import count_causes
from envlib.env.runner import EnvRunner
from envlib.runtime.errors import DistaffError
from envlib.runtime.progress import progress_bar
from envlib.runtime.terminal import printable
from envlib.storage.journal import Journal, open_journal
from envlib.types.group import ScoredDataGroup

log = logging.getLogger("distaff")

MAX_EMPTY_IN_A_ROW = 256


class _Dump:
    """Counts the groups in the file. They are in ticket order, so the last one shows where to resume."""

    def __init__(self, journal: Journal) -> None:
        self.written = self.no_signal = self.next_ticket = 0
        self.page_groups: list[ScoredDataGroup] = []
        try:
            for entry in journal.entries():
                self.count(ScoredDataGroup.model_validate(entry))
        except ValueError:
            raise DistaffError(f"{journal.path}: group {self.written + 1} is damaged. Delete it") from None

    def count(self, group: ScoredDataGroup) -> None:
        self.next_ticket = int(group.key.partition(".")[0]) + 1
        self.written, self.no_signal = self.written + 1, self.no_signal + (not group.has_signal())
        self.page_groups += [group] if self.written <= MAX_GROUPS else []


async def process(runner: EnvRunner, allow_changes: bool = False) -> None:
    config = runner.env.config
    path = Path(config.data_path_to_save_groups or f"runs/{runner.name}.jsonl")
    with journal_split(runner, path, "process", allow_changes):
        await runner.start()
    with open_journal(path, runner.settings("process"), allow_changes) as journal:
        dump = _Dump(journal)
        runner.env.state_file = state_file = Path(f"{journal.path}.state")
        if dump.written:
            log.info("%s has %d groups already", journal.path, dump.written)
        else:
            state_file.unlink(missing_ok=True)
        errors = await _fill(runner, journal, dump)
    page = journal.path.with_suffix(".page.html" if journal.path.suffix == ".html" else ".html")
    write_page(page, runner.name, dump.page_groups, dump.written, runner.env.tokenizer)
    print(f"{journal.path} has {dump.written} groups, {dump.no_signal} with equal rewards. See {page}")
    if errors:
        skipped = max(0, dump.next_ticket - dump.written)
        print(f"Skipped {skipped} tasks. Episodes that failed: {count_causes(errors)}.")


async def _fill(runner: EnvRunner, journal: Journal, dump: _Dump) -> list[str]:
    """Sample tasks until the file has `env.total_steps` groups, and return the errors of failed episodes."""
    config, ticket = runner.env.config, dump.next_ticket
    jobs: deque[asyncio.Task[list[ScoredDataGroup]]] = deque()
    errors: list[str] = []
    concurrency = max(1, config.max_episodes // max(1, config.group_size))
    total = max(config.total_steps, dump.written)
    try:
        with progress_bar(runner.name, "groups", total, dump.written) as progress:
            while dump.written < config.total_steps:
                while len(jobs) < min(concurrency, config.total_steps - dump.written):
                    jobs.append(asyncio.create_task(runner.groups(ticket)))
                    ticket += 1
                for group in await jobs.popleft():
                    errors += group.errors
                    if group.tokens:
                        journal.add(group.model_dump(mode="json"))
                        dump.count(group)
                        progress.update()
                if int(group.key) + 1 - dump.next_ticket >= MAX_EMPTY_IN_A_ROW:
                    last = printable(errors[-1]) if errors else "an empty group"
                    raise DistaffError(f"{MAX_EMPTY_IN_A_ROW} tasks in a row failed. The last error: {last}")
    finally:
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
    return errors


PROCESS = Command(
    process, "write scored groups to a JSONL file, without an API or trainer; resumable", ALLOW_CHANGES
)
