"""What an environment's author uses. The names here are Distaff's public Python surface."""

from envlib.config import APIServerConfig, BaseEnvConfig
from envlib.env import BaseEnv, Split
from envlib.episode import Completion, Episode, ToolCall, Trace
from envlib.errors import DistaffError
from envlib.group import ScoredDataGroup
from envlib.policy import Policy
from envlib.protocol import Batch
from envlib.rows import Item, ScoredDataItem, tokenize_for_trainer
from envlib.scripted import ScriptedPolicy

__all__ = [
    "APIServerConfig",
    "BaseEnv",
    "BaseEnvConfig",
    "Batch",
    "Completion",
    "DistaffError",
    "Episode",
    "Item",
    "Policy",
    "ScoredDataGroup",
    "ScoredDataItem",
    "ScriptedPolicy",
    "Split",
    "ToolCall",
    "Trace",
    "tokenize_for_trainer",
]
