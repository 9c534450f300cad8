"""The rollout store's file, `rollouts.db`: its tables and its format version."""

import sqlite3
from pathlib import Path

from envlib.errors import DistaffError

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE run (
    trainer TEXT,                    -- TrainerInfo, as last registered
    version INTEGER,                 -- the weights that the sampler holds
    evaluate INTEGER NOT NULL,       -- whether that version is to be evaluated
    leased_step INTEGER NOT NULL,    -- the last step that was given a batch
    final_step INTEGER NOT NULL      -- the last step that a checkpoint covers
);
INSERT INTO run VALUES (NULL, NULL, 0, 0, 0);
CREATE TABLE envs (
    name TEXT PRIMARY KEY,
    weight REAL NOT NULL,
    drop_no_signal INTEGER NOT NULL,
    next_ticket INTEGER NOT NULL,
    turn REAL NOT NULL               -- grows by 1 / weight with each ticket; the lowest goes next
);
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    env TEXT NOT NULL,
    key TEXT NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('sampling', 'queued', 'leased', 'trained', 'dropped')),
    reason TEXT CHECK ((state = 'dropped') = (reason IS NOT NULL)),
    version INTEGER NOT NULL,        -- of its oldest token; while sampling, a lower bound
    step INTEGER,                    -- the step that trained on it or reported its drop
    outcome TEXT,                    -- Outcome
    UNIQUE (env, key)
);
CREATE INDEX tasks_by_step ON tasks (step, state);
CREATE TABLE groups (task INTEGER PRIMARY KEY REFERENCES tasks, body TEXT NOT NULL);
CREATE TABLE evaluations (step INTEGER, env TEXT, body TEXT NOT NULL, PRIMARY KEY (step, env));
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def open_store(path: Path) -> sqlite3.Connection:
    try:
        db = sqlite3.connect(path, check_same_thread=False)
        found = db.execute("PRAGMA user_version").fetchone()[0]
        if found > FORMAT:
            raise DistaffError(
                f"{path} has format {found}, and this Distaff reads up to {FORMAT}. Upgrade it"
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")  # a commit survives a power cut, not only a crash
        if found == 0:
            db.executescript(_SCHEMA)
    except sqlite3.Error as error:
        raise DistaffError(f"{path} did not open as a rollout store: {error}") from None
    db.row_factory = sqlite3.Row
    return db
