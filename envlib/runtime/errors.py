"""The errors that users are meant to read, and the way every command reports them."""

import errno
import logging
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from envlib.runtime.redaction import redact
from envlib.runtime.terminal import printable

WARNING = " WARNING "
"""Marks the log lines that `distaff run` repeats for the user."""


class DistaffError(Exception):
    """A problem that the user can fix. The message says what is wrong, where, and what to do.

    A command that ends with this error prints the message without a traceback, and exits with status 1.
    Inside `rollout`, it fails only that episode.

        raise DistaffError(f"{path} has no 'answer' column. Add one, or set env.data to another file")
    """


class Unreachable(DistaffError):
    """Another process that the run needs does not respond, or cannot be used.

    No task is at fault, so raising this inside `rollout` ends the command instead of failing one episode.
    Raise it when a service that every episode needs, such as a reward model, stays down.
    """


class PromptTooLong(DistaffError):
    """A prompt leaves no room for a completion in the model's context window.

    `Policy.chat` and `Policy.complete` raise it. Unless `rollout` catches it, the episode counts as an error.
    """


def first_line(error: BaseException) -> str:
    """Return the first line of a library's exception, to quote in one of Distaff's messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _for_stderr(text: str) -> str:
    """Return a message without secrets or control characters, in which no part passes for a log line.

    Further lines are indented. A quoted time and WARNING get a second space, or `distaff run` would repeat
    what follows as a warning.
    """
    return re.sub(rf"(?<=\d\d:\d\d:\d\d)(?={WARNING})", " ", printable(redact(text), newline="\n  "))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (
            f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {_for_stderr(super().format(record))}"
        )


class _LibraryFormatter(logging.Formatter):
    """For the other loggers, such as asyncio's, which reports the error of a task that nobody awaits."""

    def format(self, record: logging.LogRecord) -> str:
        return _for_stderr(super().format(record))


def _print_traceback(error: BaseException | None) -> None:
    print(_for_stderr("".join(traceback.format_exception(error)).rstrip()), file=sys.stderr)


def _print_thread_traceback(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:  # which is a normal way for a thread to end
        _print_traceback(failure.exc_value)


def _print_warning(message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
    print(_for_stderr(warnings.formatwarning(message, category, filename, lineno).rstrip()), file=sys.stderr)


def explain_os_error(error: OSError) -> str:
    disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = ". Free some space, and run the same command again" if disk_full else ""
    return f"{error.strerror}" + (f": {error.filename}" if error.filename else "") + advice


@contextmanager
def command() -> Iterator[None]:
    """Run a command: log to stderr, and turn an expected failure into one message and an exit code."""
    log, handler = logging.getLogger("distaff"), logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    if logging.lastResort:
        logging.lastResort.setFormatter(_LibraryFormatter())
    warnings.showwarning = _print_warning
    sys.excepthook = lambda _, error, __: _print_traceback(error)
    threading.excepthook = _print_thread_traceback
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except DistaffError as error:
        sys.exit(_for_stderr(f"error: {error}"))
    except OSError as error:
        if error.errno is None:
            raise
        sys.exit(_for_stderr(f"error: {explain_os_error(error)}"))
    # If `exec` of a model's program raised KeyboardInterrupt, CPython ends with SIGINT, even though the
    # exception was caught. The next `exec` of a string clears that flag.
    exec("")
