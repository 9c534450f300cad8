"""Finding a pretrained model's files, and loading its tokenizer."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from envlib.runtime import heartbeat
from envlib.runtime.control_tokens import MarkedText, Placeholders, control_tokens
from envlib.runtime.errors import DistaffError, first_line
from envlib.runtime.imports import heavy_imports
from envlib.runtime.unicode_text import well_formed

TRUST_VARIABLE = "DISTAFF_TRUST_REMOTE_CODE"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"
"""The key of `ADAPTER_CONFIG` that names the adapter's base model."""
_SINGLE_SHARD = "model.safetensors"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def trusts_remote_code() -> bool:
    """Whether the user allows a model's own Python code to run, by setting `DISTAFF_TRUST_REMOTE_CODE=1`.

    Pass the result as `trust_remote_code` to transformers. This is an environment variable instead of a
    config key, so that running someone else's config cannot turn it on.
    """
    return os.environ.get(TRUST_VARIABLE, "").lower() in ("1", "true")


def explain_load_error(error: Exception) -> str:
    """Return a one-line reason for an exception from `from_pretrained`, to quote in a `DistaffError`."""
    if "trust_remote_code" in str(error):
        return f"the model needs to run its own code. Read that code, and then set {TRUST_VARIABLE}=1"
    return first_line(error)


def model_folder(name: str, weights: bool = True) -> Path:
    """Return the local folder of a model, and download the model first if it is not cached.

    The model may be a LoRA adapter. Its base model is then downloaded too, if the weights are needed.

    Args:
        name: A path, or the name of a model on Hugging Face.
        weights: Whether the weights are needed. If false, only the config and tokenizer are downloaded.

    Raises:
        DistaffError: If the model is not found, or lacks the config and safetensors weights that are needed.
    """
    return model_folders(name)[0] if weights else _find_folder(name, weights=False)


def base_folder(name: str, weights: bool = True) -> Path:
    """Return the folder that has a model's `config.json`: its own, or for an adapter that of its base."""
    return model_folders(name, weights)[-1]


def model_folders(name: str, weights: bool = True) -> list[Path]:
    """Return a model's folder and, if it is an adapter, those of its bases, which end with a full model."""
    folders = [_find_folder(name, weights)]
    while is_adapter(adapter := folders[-1]):
        try:
            folder = _find_folder(_base_name(adapter), weights)
            if any(map(folder.samefile, folders)):
                raise DistaffError("the adapter would be its own base")
        except DistaffError as error:
            raise DistaffError(
                f"the base model of the adapter {adapter} is not usable: {error}. "
                f"Correct {BASE_KEY} in its {ADAPTER_CONFIG}"
            ) from None
        folders.append(folder)
    return folders


def is_adapter(folder: Path) -> bool:
    """Whether a folder holds a peft adapter, and no model of its own."""
    return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors*"))


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files, or an empty one if there is no such file."""
    return parse_json(path.read_bytes(), path) if path.is_file() else {}


def parse_json(text: bytes, path: Path) -> dict[str, Any]:
    """Return the JSON object that was read from `path`."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise DistaffError(f"{path} is damaged ({first_line(error)}). Copy or download it again") from None


def _base_name(adapter: Path) -> str:
    """peft saves a relative path as it was typed, so the folders around the adapter are searched too."""
    name = read_json(adapter / ADAPTER_CONFIG).get(BASE_KEY)
    if not name or not isinstance(name, str):
        raise DistaffError("none is named")
    if Path(name).expanduser().is_dir():
        return name
    nearby = (root / name for root in adapter.resolve().parents)
    return str(next((path for path in nearby if (path / CONFIG).is_file()), name))


def _find_folder(name: str, weights: bool) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists():
            raise DistaffError(f"there is no model folder '{name}' (looked from {Path.cwd()})")
        folder = _download(name, weights)
    if weights and is_adapter(folder):
        if not (folder / ADAPTER_FILE).is_file():
            raise DistaffError(f"the adapter '{name}' has no {ADAPTER_FILE}. Save it as safetensors")
    elif weights and not ((folder / CONFIG).is_file() and any(folder.glob("*.safetensors"))):
        raise DistaffError(f"'{name}' is not a model: it needs a config.json and weights as .safetensors")
    return folder


@heartbeat.idle()
def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
    code = ["*.py"] if trusts_remote_code() else []
    options: dict[str, Any] = {"allow_patterns": patterns + code, "ignore_patterns": ["*/*"]}
    # The cache is tried first, so that a run needs no network and all its processes get one revision.
    with contextlib.suppress(Exception):
        cached = Path(snapshot_download(name, local_files_only=True, **options))
        if _is_complete(cached, weights):
            return cached
    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:  # the hub's clients raise many unrelated types
        raise DistaffError(
            f"the model '{name}' is not a folder, and Hugging Face did not provide it. Check the name, the "
            f"network, and `hf auth login` for a gated model ({first_line(error)})"
        ) from None


def _is_complete(folder: Path, weights: bool) -> bool:
    if is_adapter(folder) and (not weights or (folder / ADAPTER_FILE).exists()):
        return True
    needed = ["tokenizer.json", "tokenizer_config.json"]
    if trusts_remote_code() and not any(folder.glob("*.py")):
        return False  # the model may have been downloaded before its code was trusted
    if weights:
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [_SINGLE_SHARD]
        needed += ["config.json", *shards]
    return all((folder / name).exists() for name in needed)


def tokenizer_folder(name: str) -> Path:
    """Return the folder with a model's tokenizer. An adapter that has none uses that of its base."""

    def has_tokenizer(folder: Path) -> bool:
        return not is_adapter(folder) or any(folder.glob("tokenizer*"))

    folder = model_folder(name, weights=False)
    return folder if has_tokenizer(folder) else next(filter(has_tokenizer, model_folders(name, False)))


def load_tokenizer(name: str) -> Any:
    """Load the transformers tokenizer of a model, without downloading its weights.

    Args:
        name: A path, or the name of a model on Hugging Face.

    Raises:
        DistaffError: If the model is not found, or its tokenizer does not load.
    """
    folder = tokenizer_folder(name)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # hides "PyTorch was not found"
    with heavy_imports():
        from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_remote_code())
    except Exception as error:  # each tokenizer class fails in its own way
        raise DistaffError(f"the tokenizer of '{name}' did not load: {explain_load_error(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DistaffError(f"'{name}' has no tokenizer files. Save the tokenizer into the model's folder")
    return tokenizer


def render_chat(tokenizer: Any, messages: list[Any], **options: Any) -> str:
    """Apply the model's chat template, and return the text.

        prompt_ids = encode(tokenizer, render_chat(tokenizer, [{"role": "user", "content": "Hello"}]))

    A control token that a message or a tool's schema spells out, such as `<|im_end|>`, is only text. The
    result remembers where those are, so that `encode` and `Policy.complete` tokenize them as ordinary
    characters. It still does after `+` or slicing, but not after any other string operation. An assistant's
    message keeps the special tokens that do not delimit turns, such as tags around its reasoning.

    Args:
        tokenizer: A tokenizer that has a chat template.
        messages: The chat, in OpenAI's format.
        **options: Passed to `apply_chat_template`. `add_generation_prompt` is true by default.
    """
    if not tokenizer.chat_template:
        raise DistaffError("the model has no chat template. Use an instruction-tuned one, or plain prompts")
    placeholders = Placeholders(control_tokens(tokenizer))
    chat = [placeholders.in_message(message) for message in messages]
    options |= {key: placeholders.in_data(options[key]) for key in options.keys() & {"tools", "documents"}}
    options.setdefault("add_generation_prompt", True)
    return placeholders.restore(well_formed(tokenizer.apply_chat_template(chat, **options, tokenize=False)))


def encode(
    tokenizer: Any, text: str, *, literal: bool = False, add_special_tokens: bool = False
) -> list[int]:
    """Return the token ids of a text. A lone surrogate is read as U+FFFD.

    Args:
        tokenizer: The model's tokenizer.
        text: Any text. The defaults suit the output of `render_chat`.
        literal: Whether the text is data, in which a control token such as `<|im_end|>` is only text.
        add_special_tokens: Whether to add the tokenizer's usual special tokens, such as BOS. A text that
            begins with them does not get them again.
    """
    text = well_formed(text)
    if literal:
        text = control_tokens(tokenizer).as_data(text)
    if isinstance(text, MarkedText) and text.literal:
        ids = control_tokens(tokenizer).encode(tokenizer, text)
    else:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    before, after = usual_special_tokens(tokenizer) if add_special_tokens else ([], [])
    return ids if before and ids[: len(before)] == before else before + ids + after


def usual_special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer adds before a text, such as BOS, and those that it adds after."""
    bare, ids = encode(tokenizer, "a"), tokenizer("a")["input_ids"]
    start = ids.index(bare[0]) if bare else len(ids)
    return ids[:start], ids[start + len(bare) :]


def decode(tokenizer: Any, ids: list[int]) -> str:
    """Return the text of token ids exactly, with their special tokens."""
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def is_special(tokenizer: Any, token: int) -> bool:
    """Whether a token is marked as special, as nearly every token that ends a reply is."""
    return tokenizer.decode([token], skip_special_tokens=True) != tokenizer.decode([token])
