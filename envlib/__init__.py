"""What an environment's author uses. The names here are Distaff's public Python surface."""

from envlib.clients.inference import InferenceClient
from envlib.clients.judge import Judge, JudgeError
from envlib.commands import Command
from envlib.commands.cli import run_cli
from envlib.compat.importer import keep_old_names
from envlib.config import MUTABLE_ON_RESUME, AnyCase, APIServerConfig, BaseEnvConfig, Device, Dtype
from envlib.config.fields import USER_CODE
from envlib.config.loading import read_yaml
from envlib.data.csv_rows import MissingHeader
from envlib.data.holdout import fingerprint, hold_out
from envlib.data.normalize import normalize_answer
from envlib.data.record import Record
from envlib.data.sources import data_files, find_file, read_rows, source_files, split_name
from envlib.data.spool import Spool, Spooled
from envlib.env.base import BaseEnv, Split
from envlib.env.isolation.workers import run_in_process
from envlib.env.runner import EnvRunner
from envlib.env.scored_items import Item, ScoredDataItem
from envlib.policy.parsing import parse_reply
from envlib.policy.policy import Policy
from envlib.policy.retokenize import tokenize_for_trainer
from envlib.policy.scripted import ScriptedPolicy
from envlib.runtime.errors import DistaffError, PromptTooLong, Unreachable
from envlib.runtime.memory_lock import MemoryLock, device_name
from envlib.runtime.pretrained import (
    encode,
    explain_load_error,
    load_tokenizer,
    model_folder,
    render_chat,
    trusts_remote_code,
)
from envlib.runtime.progress import progress_bar
from envlib.runtime.user_code.sources import import_function
from envlib.runtime.word_cache import token_starts
from envlib.storage.files import atomic_write, read_text
from envlib.storage.journal import open_journal
from envlib.types.episode import Completion, Episode, ToolCall, Trace
from envlib.types.group import ScoredDataGroup
from envlib.types.protocol import Batch
from envlib.types.ticket import current_ticket

__all__ = [
    "MUTABLE_ON_RESUME",
    "USER_CODE",
    "APIServerConfig",
    "AnyCase",
    "BaseEnv",
    "BaseEnvConfig",
    "Batch",
    "Command",
    "Completion",
    "Device",
    "DistaffError",
    "Dtype",
    "EnvRunner",
    "Episode",
    "InferenceClient",
    "Item",
    "Judge",
    "JudgeError",
    "MemoryLock",
    "MissingHeader",
    "Policy",
    "PromptTooLong",
    "Record",
    "ScoredDataGroup",
    "ScoredDataItem",
    "ScriptedPolicy",
    "Split",
    "Spool",
    "Spooled",
    "ToolCall",
    "Trace",
    "Unreachable",
    "atomic_write",
    "current_ticket",
    "data_files",
    "device_name",
    "encode",
    "explain_load_error",
    "find_file",
    "fingerprint",
    "hold_out",
    "import_function",
    "load_tokenizer",
    "model_folder",
    "normalize_answer",
    "open_journal",
    "parse_reply",
    "progress_bar",
    "read_rows",
    "read_text",
    "read_yaml",
    "render_chat",
    "run_cli",
    "run_in_process",
    "source_files",
    "split_name",
    "token_starts",
    "tokenize_for_trainer",
    "trusts_remote_code",
]

keep_old_names(__name__)
