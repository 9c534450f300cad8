"""The rules by which `hold_out` splits tasks. Stored results record which one they used."""

from typing import Literal

SplitRule = Literal["threshold", "ranked"]
"""`threshold` holds out the tasks whose fingerprints are below a threshold. `ranked`, the rule of the first
release, holds out a fixed number of the lowest fingerprints, so that adding tasks moves others."""

RULE_VARIABLE = "DISTAFF_HOLD_OUT"
"""Sets the rule for a process that cannot learn it from its run in time."""
