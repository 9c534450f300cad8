"""The rollout store, `rollouts.db`: its schema, its migrations, and how to open it."""

import logging
import os
import sqlite3
from pathlib import Path

from envlib.runtime.errors import DistaffError

log = logging.getLogger("distaff")

BUSY_SECONDS = 2
"""How long to wait for another process's lock. The API has only a few seconds to exit when a run stops."""

_FORMAT_1 = """
CREATE TABLE run (
    trainer TEXT,                    -- TrainerInfo, as last registered
    version INTEGER,                 -- the weight version that the inference servers hold
    evaluate INTEGER NOT NULL,       -- 0, or 1 + the versions since the one that is to be evaluated
    leased_step INTEGER NOT NULL,    -- the last step that was given a batch
    final_step INTEGER NOT NULL      -- the last step that a checkpoint covers
);
INSERT INTO run VALUES (NULL, NULL, 0, 0, 0);
CREATE TABLE envs (
    name TEXT PRIMARY KEY,
    weight REAL NOT NULL,
    drop_no_signal INTEGER NOT NULL,
    next_ticket INTEGER NOT NULL,
    turn REAL NOT NULL               -- virtual time: grows by 1 / weight with each ticket
);
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    env TEXT NOT NULL,
    key TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('sampling', 'queued', 'leased', 'trained', 'dropped')),
    reason TEXT CHECK ((state = 'dropped') = (reason IS NOT NULL)),
    version INTEGER NOT NULL,        -- the weight version of its oldest token; while sampling, a lower bound
    step INTEGER,                    -- the step that trained on it or reported its drop
    outcome TEXT,                    -- Outcome
    UNIQUE (env, key)
);
CREATE INDEX tasks_by_step ON tasks (step, state);
CREATE TABLE groups (task INTEGER PRIMARY KEY REFERENCES tasks, body TEXT NOT NULL);
CREATE TABLE evaluations (step INTEGER, env TEXT, body TEXT NOT NULL, PRIMARY KEY (step, env));
"""

# From format 2, a new body is a serialized group. Bodies that were stored as JSON stay as they are.
_FORMAT_2 = """
ALTER TABLE run ADD epoch INTEGER NOT NULL DEFAULT 0;        -- how often a trainer has registered
ALTER TABLE run ADD pruned_step INTEGER NOT NULL DEFAULT 0;  -- the last step whose bodies are deleted
ALTER TABLE run ADD repeats INTEGER NOT NULL DEFAULT 0;      -- posts of what was stored already
ALTER TABLE run ADD atropos TEXT;                            -- what a trainer sent to /register
ALTER TABLE envs ADD asks INTEGER NOT NULL DEFAULT 1;        -- 0 if it posts without pulling tickets
ALTER TABLE envs ADD active INTEGER NOT NULL DEFAULT 1;
ALTER TABLE envs ADD group_size INTEGER;
ALTER TABLE tasks ADD extra INTEGER NOT NULL DEFAULT 0;      -- 1 if no ticket was issued for it
ALTER TABLE tasks ADD row_count INTEGER;
UPDATE tasks SET row_count = (SELECT json_array_length(body, '$.tokens') FROM groups WHERE task = id)
    WHERE state = 'queued';
CREATE TABLE digests (digest BLOB PRIMARY KEY, arrived REAL NOT NULL);  -- of recent posts with no key
CREATE TABLE atropos_envs (id INTEGER PRIMARY KEY, env TEXT NOT NULL, body TEXT NOT NULL,
    connected INTEGER NOT NULL);
CREATE TABLE totals (state TEXT, reason TEXT, count INTEGER NOT NULL, PRIMARY KEY (state, reason));
INSERT INTO totals SELECT state, coalesce(reason, ''), count(*) FROM tasks GROUP BY 1, 2;
CREATE TRIGGER task_added AFTER INSERT ON tasks BEGIN
    INSERT INTO totals VALUES (new.state, coalesce(new.reason, ''), 1)
        ON CONFLICT (state, reason) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER task_moved AFTER UPDATE OF state, reason ON tasks BEGIN
    UPDATE totals SET count = count - 1 WHERE state = old.state AND reason = coalesce(old.reason, '');
    INSERT INTO totals VALUES (new.state, coalesce(new.reason, ''), 1)
        ON CONFLICT (state, reason) DO UPDATE SET count = count + 1;
END;
"""

# Format 3 changes no table. A new body leaves out shared prefixes, so an older release cannot read it.
_FORMAT_3 = ""

_MIGRATIONS = (_FORMAT_1, _FORMAT_2, _FORMAT_3)
FORMAT = len(_MIGRATIONS)

# The random id of each step's lease. An older release ignores this table, so it needs no new format.
_LEASES = "CREATE TABLE IF NOT EXISTS leases (step INTEGER PRIMARY KEY, id TEXT NOT NULL)"


def open_store(path: Path) -> sqlite3.Connection:
    """Open or create a store for writing, and migrate it to the current format."""
    try:
        db = sqlite3.connect(path, timeout=BUSY_SECONDS, check_same_thread=False)
        format = checked_format(db, path)
        db.execute("PRAGMA page_size = 16384")  # applies to a new file; a group spans many pages
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")  # a commit survives a power cut, not only a crash
        for number, script in enumerate(_MIGRATIONS[format:], format + 1):
            db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
        db.execute(_LEASES)
    except sqlite3.Error as error:
        raise DistaffError(f"{path} did not open as a rollout store: {explain(error)}") from None
    db.row_factory = sqlite3.Row
    return db


def open_read_only(path: Path) -> sqlite3.Connection:
    """Open a store without changing it. The store is not migrated, so it may have any earlier format."""
    path = path.resolve()
    # A reader creates the write-ahead log if there is none. Where it may not, SQLite opens the file only as
    # immutable, which is safe because a store without a log has no writer.
    immutable = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    try:
        db = sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={immutable:d}", uri=True)
        checked_format(db, path)
    except sqlite3.Error as error:
        raise DistaffError(f"{path} did not open as a rollout store: {error}") from None
    db.row_factory = sqlite3.Row
    return db


def flush(db: sqlite3.Connection, path: Path) -> None:
    """Move the write-ahead log into the store's own file, so that a copy of that file alone is complete.

    A failure is only a warning, because the log still has the data.
    """
    try:
        _, logged, moved = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        problem = "another process is in the middle of reading it" if moved < logged else None
    except sqlite3.OperationalError as error:
        problem = explain(error)
    if problem:
        log.warning("%s is incomplete without %s-wal, so copy them together: %s", path, path, problem)


def checked_format(db: sqlite3.Connection, path: Path) -> int:
    """Return the store's format number. Raises if a newer Distaff wrote the store."""
    if (format := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise DistaffError(f"{path} has format {format}, and this Distaff reads up to {FORMAT}. Upgrade it")
    return format


def is_corrupt(error: sqlite3.Error) -> bool:
    return _error_name(error).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def explain(error: sqlite3.Error) -> str:
    """Return SQLite's message, with advice if the file is corrupt or the disk is full."""
    if is_corrupt(error):
        return f"{error}. Move it away: a run with a checkpoint goes on from there with a new one"
    if _error_name(error).startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return f"{error}. Acknowledged groups are safe. Free some space on the disk, and see api.keep_steps"
    return str(error)


def _error_name(error: sqlite3.Error) -> str:
    return getattr(error, "sqlite_errorname", None) or ""
