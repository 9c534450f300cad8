"""How the processes of a resumed run wait until the launcher has accepted the environments' data."""

import json
import math
import time
from pathlib import Path

from envlib.runtime import heartbeat
from envlib.runtime.errors import DistaffError
from envlib.storage.changes import Inputs
from envlib.storage.files import write_text

POLL_SECONDS = 0.02


class Approval:
    """The files through which the environments report their inputs, and the launcher lets the run begin."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._granted = folder, folder / "approved"

    def report(self, name: str, inputs: Inputs) -> None:
        """Give the launcher an environment's inputs, and wait for its approval."""
        write_text(self._folder / f"{name}.inputs", json.dumps(inputs.model_dump()))
        self.wait()

    def reports(self, names: list[str]) -> dict[str, Inputs] | None:
        """Return the inputs of these environments, once all of them have reported."""
        paths = {name: self._folder / f"{name}.inputs" for name in names}
        if not all(path.exists() for path in paths.values()):
            return None
        return {name: Inputs.model_validate(json.loads(path.read_bytes())) for name, path in paths.items()}

    @property
    def granted(self) -> bool:
        return self._granted.exists()

    @heartbeat.idle()
    def wait(self, seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not self.granted:
            if time.monotonic() > deadline:
                raise DistaffError(
                    f"an environment has not loaded its tasks after {seconds:.0f} s. See its log, or raise "
                    "wait_timeout"
                )
            time.sleep(POLL_SECONDS)

    def grant(self) -> None:
        self._granted.touch()
