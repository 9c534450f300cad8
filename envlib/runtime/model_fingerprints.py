"""Fingerprints of a model folder's weights and tokenizer, computed without torch or transformers."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    BASE_KEY,
    CONFIG,
    is_adapter,
    model_folders,
    parse_json,
    read_json,
    tokenizer_folder,
)

SAMPLED_BYTES = 64 << 20
"""About how much of a model is read. Every tensor gets an equal part, so a small model is read in full."""
PIECE_BYTES = 64 << 10
WEIGHTS = "the model's weights"
_INDEX = "model.safetensors.index.json"
_UNIMPORTANT_KEYS = {"transformers_version", "_name_or_path", "use_cache"}
_VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken")


def json_digest(value: Any) -> str:
    """Return a short digest of a JSON value, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model_fingerprints(folder: Path) -> dict[str, str]:
    """Return the fingerprints of a folder's weights and `config.json`, or none if it holds no model.

    They do not depend on how the tensors are split into files. An adapter's weights include its settings and
    the weights of its base, wherever that is.
    """
    if is_adapter(folder):
        return _adapter_fingerprints(folder)
    files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not files or not (config := read_json(folder / CONFIG)):
        return {}
    if indexed := set(read_json(folder / _INDEX).get("weight_map", {}).values()):
        files = [path for path in files if path.name in indexed] or files
    settings = {key: value for key, value in config.items() if key not in _UNIMPORTANT_KEYS}
    return {WEIGHTS: _weights_digest(files), "the model's config.json": json_digest(settings)}


def _adapter_fingerprints(folder: Path) -> dict[str, str]:
    try:
        base = model_fingerprints(model_folders(str(folder))[1])
    except DistaffError:  # loading the model reports this
        return {}
    settings = read_json(folder / ADAPTER_CONFIG) | {BASE_KEY: base.get(WEIGHTS)}
    return base | {WEIGHTS: json_digest([settings, _weights_digest([folder / ADAPTER_FILE])])}


def _weights_digest(files: list[Path]) -> str:
    headers = {path: _read_header(path) for path in files}
    budget = max(1, SAMPLED_BYTES // max(1, sum(len(tensors) for _, tensors in headers.values())))
    samples = {}
    for path, (data_start, tensors) in headers.items():
        with path.open("rb", buffering=0) as file:
            for name, tensor in tensors.items():
                digest = hashlib.sha256()
                first, end = tensor["data_offsets"]
                for start, size in _pieces(first, end, budget):
                    file.seek(data_start + start)
                    digest.update(file.read(size))
                samples[name] = [tensor["dtype"], tensor["shape"], digest.hexdigest()]
    return json_digest(samples)


def tokenizer_fingerprints(folder: Path) -> dict[str, str]:
    """Return the fingerprints of a folder's vocabulary and chat template, or none without a tokenizer."""
    if is_adapter(folder):
        with suppress(DistaffError):  # loading the tokenizer reports this
            folder = tokenizer_folder(str(folder))
    config, core = read_json(folder / "tokenizer_config.json"), read_json(folder / "tokenizer.json")
    vocabulary: list[Any]
    if model := core.get("model"):
        # A merge is written as a pair or as one string, depending on the version of the library.
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
        added = sorted((token["id"], token["content"]) for token in core.get("added_tokens", []))
        vocabulary = [model.get("vocab"), merges, added, core.get("normalizer"), core.get("pre_tokenizer")]
    elif files := sorted(path for pattern in _VOCABULARY_FILES for path in folder.glob(pattern)):
        vocabulary = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.is_file()]
    else:
        return {}
    ends = [config.get(key) for key in ("bos_token", "eos_token")]
    vocabulary += [token.get("content") if isinstance(token, dict) else token for token in ends]
    jinja = folder / "chat_template.jinja"
    template = jinja.read_text("utf-8", "replace") if jinja.is_file() else config.get("chat_template")
    return {"the tokenizer's vocabulary": json_digest(vocabulary), "the chat template": json_digest(template)}


def folder_fingerprints(folder: Path) -> dict[str, str]:
    """Return the fingerprints of both the model and the tokenizer in a folder."""
    return model_fingerprints(folder) | tokenizer_fingerprints(folder)


def _pieces(start: int, end: int, budget: int) -> list[tuple[int, int]]:
    """Return the offsets and sizes of evenly spaced pieces of a tensor, of `budget` bytes in all."""
    if end - start <= budget:
        return [(start, end - start)]
    count = max(2, budget // PIECE_BYTES)
    size = max(1, budget // count)
    return [(start + (end - start - size) * index // (count - 1), size) for index in range(count)]


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the offset at which a safetensors file's data starts, and the entries of its tensors."""
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), SAMPLED_BYTES)
        header = parse_json(file.read(length), path)
    return 8 + length, {name: entry for name, entry in header.items() if name != "__metadata__"}
