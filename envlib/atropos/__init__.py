"""Compatibility with environments written for Atropos: import from here whatever came from `atroposlib`.

New environments do not need this package. `docs/atropos.md` lists the differences from Atropos.
"""

import logging
from typing import Any

from envlib.atropos.config import APIServerConfig, BaseEnvConfig, EvalHandlingEnum
from envlib.atropos.env import BaseEnv, ScoredDataGroup
from envlib.env.scored_items import Item, ScoredDataItem
from envlib.policy.retokenize import tokenize_for_trainer

ServerBaseline = APIServerConfig
Message = dict[str, Any]
GameHistory = list[dict[str, Any]]
number = int | float
logger = logging.getLogger("distaff")

__all__ = [
    "APIServerConfig",
    "BaseEnv",
    "BaseEnvConfig",
    "EvalHandlingEnum",
    "GameHistory",
    "Item",
    "Message",
    "ScoredDataGroup",
    "ScoredDataItem",
    "ServerBaseline",
    "logger",
    "number",
    "tokenize_for_trainer",
]
