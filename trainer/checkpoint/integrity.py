"""Verifying checkpoints, and choosing the one that a run resumes from."""

import itertools
import json
import logging
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from envlib.runtime.errors import DistaffError, first_line
from envlib.storage.run_dir import list_checkpoints

log = logging.getLogger("distaff")

STATE = "trainer_state.json"
NEWEST_FORMAT = 4
CHUNK_BYTES = 1 << 18


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Read a checkpoint's `trainer_state.json`, and refuse a format that is too new."""
    state = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
    if state["format"] > NEWEST_FORMAT:
        raise DistaffError(
            f"{checkpoint} has format {state['format']}, which is newer than this Distaff. Upgrade it"
        )
    return state


def checksums(folder: Path) -> dict[str, int]:
    """Return the CRC-32 of each safetensors file. The other files are small, and users may edit them."""
    sums = {}
    for path in sorted(folder.rglob("*.safetensors")):
        crc = 0
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
        sums[path.relative_to(folder).as_posix()] = crc
    return sums


def find_damage(checkpoint: Path) -> str | None:
    """Describe what is wrong with a checkpoint, or return `None` if it is intact."""
    path = checkpoint / STATE
    try:
        state = read_state(checkpoint)
        for path in checkpoint.glob("*.json"):
            json.loads(path.read_bytes())
        for path in checkpoint.rglob("*.safetensors"):  # the only check if no checksums were saved
            with safe_open(path, "np"):
                pass
        actual, expected = checksums(checkpoint), state.get("checksums", {})
    except (FileNotFoundError, ValueError, KeyError, TypeError, SafetensorError) as error:
        return f"{path.name} cannot be read: {first_line(error)}"
    if not (checkpoint / ("adapter_config.json" if state.get("lora") else "config.json")).exists():
        return "its config is missing"
    changed = (name for name, crc in expected.items() if actual.get(name) != crc)
    return next((f"{name} is missing, or does not match its checksum" for name in changed), None)


def latest_intact_checkpoint(run_dir: Path) -> Path | None:
    """Return the newest intact checkpoint, if any. Damaged ones after it are renamed, and never deleted."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(list_checkpoints(run_dir)):
        if fault := find_damage(checkpoint):
            damaged[checkpoint] = fault
            continue
        for path, fault in damaged.items():
            names = (path.with_name(f"damaged{n or ''}_{path.name}") for n in itertools.count())
            moved = path.rename(next(name for name in names if not name.exists()))
            log.warning("%s is damaged (%s), so it is moved to %s. Using %s", path, fault, moved, checkpoint)
        return checkpoint
    for path, fault in damaged.items():
        raise DistaffError(
            f"the checkpoint {path} is damaged ({fault}), and there is no good one before it. "
            "Restore it from a copy, or give another --run-dir"
        )
    return None
