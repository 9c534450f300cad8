"""Real models' chat templates. They keep their own licences, so they are read from TRL's wheel."""

import copy
import functools
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ROOT = Path(__file__).parent.parent
FOLDERS = [
    *ROOT.glob(".venv-templates/trl/chat_templates"),
    *ROOT.glob(".venv-trl/lib/*/*/trl/chat_templates"),
]
TEMPLATES = {path.stem: path for folder in FOLDERS[:1] for path in sorted(folder.glob("*.jinja"))}
needs_templates = pytest.mark.skipif(
    not TEMPLATES,
    reason="the chat templates are absent: run `make .venv-templates/.ready`, as `make test` does",
)
_SPECIAL = re.compile("<[|\uff5c][^\\s<>]+?>|<\\w+\\|>|\\[/?[A-Z_]{4,}\\]|<(?:start|end)_of_turn>")


@functools.cache
def _bytes():
    core = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def tokenizer_with(template, **settings):
    """One token for each byte, and a special token for each tag in the template that looks like one."""
    core = copy.deepcopy(_bytes())
    core.add_special_tokens(sorted(tag for tag in set(_SPECIAL.findall(template)) if "DSML" not in tag))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template, **settings
    )


def tokenizer_of(name):
    return tokenizer_with(TEMPLATES[name].read_text())
