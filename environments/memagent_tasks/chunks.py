"""Splits a document into chunks of a fixed number of tokens."""

import asyncio
import threading
from functools import lru_cache
from itertools import pairwise
from typing import Any

from environments.memagent_tasks.questions import Document
from envlib import token_starts


class Chunker:
    """Splits documents in a worker thread, and caches the chunks of the last few."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A group's episodes ask at the same time. One splits the document, and the others hit the cache.
        # The lock also keeps the tokenizer's working memory to that of one document.
        self._lock, self._cached = threading.Lock(), lru_cache(maxsize=8)(self._split)

    async def chunks(self, document: Document | tuple[str, ...], size: int) -> tuple[str, ...]:
        if isinstance(document, tuple):  # already in chunks
            return document
        return await asyncio.to_thread(self._split_once, document, size)

    def _split_once(self, document: Document, size: int) -> tuple[str, ...]:
        with self._lock:
            return self._cached(document, size)

    def _split(self, document: Document, size: int) -> tuple[str, ...]:
        # Slice the text at token offsets. Decoding each chunk's ids could break a character at its edge.
        text = document.read()
        boundaries = [0, *token_starts(self._tokenizer, text, size, literal=True), len(text)]
        return tuple(text[start:end] for start, end in pairwise(boundaries))
