"""The weight version that an inference server reports at `/weight_info`.

The trainer sets it, and clients read it before each request. A server is used only while it reports a
version, so a server that has restarted, is updating its weights or has failed gets no work.
"""

import re
from dataclasses import dataclass
from typing import Self

UNSET = "default"
"""What a server reports after it starts, until a trainer sets a version."""
UPDATING = "swapping"
"""What a server reports during a weight update."""
FAILED = "failed"
"""What a server reports when its weights are unknown. Only a restart clears this state."""


@dataclass(frozen=True)
class WeightVersion:
    """A weight version, written as `7`, or as `7:NAME` if requests must ask for the LoRA adapter NAME."""

    version: int
    adapter: str | None = None

    def __str__(self) -> str:
        return f"{self.version}:{self.adapter}" if self.adapter else str(self.version)

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """Parse what a server reports. Returns `None` if that is not a version, as with `UNSET`."""
        version, _, adapter = str(text).partition(":")
        valid = re.fullmatch("[0-9]{1,10}", version) and int(version) < 2**31  # traces store 32-bit versions
        return cls(int(version), adapter or None) if valid else None
