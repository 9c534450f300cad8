"""The model that an inference server holds, as its `/v1/models` route describes it."""

import logging
from dataclasses import dataclass
from typing import Any

from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import load_tokenizer

log = logging.getLogger("distaff")

KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
"""vLLM's request fields for the text as the model wrote it. The token that ends it is still left out."""


@dataclass(frozen=True)
class ServedModel:
    """A server's model. `context` is its maximum length in tokens, and `owner` names the server software."""

    name: str
    source: str
    """The folder or Hub id from which the server loaded the model and its tokenizer."""
    context: int | None
    owner: str | None = None
    is_adapter: bool = False

    @property
    def takes_token_ids(self) -> bool:
        """Whether the server is known to accept token ids. An unknown server may accept them too."""
        return self.owner in ("vllm", "distaff")

    @property
    def text_fields(self) -> dict[str, bool]:
        """`KEEP_SPECIAL_TOKENS` if the server is known to accept them. A hosted service may refuse them."""
        return KEEP_SPECIAL_TOKENS if self.takes_token_ids else {}

    def tokenizer(self, name: str | None, key: str) -> Any:
        """Load the tokenizer `name`, or else the model's own. An error tells the user to set `key`."""
        try:
            return load_tokenizer(name or self.source)
        except DistaffError as error:
            if name:
                raise
            raise DistaffError(f"set {key} to the served model's tokenizer: {error}") from None


def find_model(
    listing: Any, requested_name: str | None, url: str, key: str = "openai.model_name"
) -> ServedModel:
    """Find the requested model, or else the first one, in the body of `/v1/models`.

    `listing` is `None` if the server has no such route. `key` is the setting that names the model.
    """
    try:
        cards = {card["id"]: card for card in (listing if isinstance(listing, list) else listing["data"])}
    except (LookupError, TypeError):
        cards = {}
    name = requested_name or next(iter(cards), None)
    if name is None:
        raise DistaffError(f"{url} lists no models. If it is an OpenAI-style server, set {key}")
    if name not in cards:
        # Hosted services also accept names that they do not list.
        if any("max_model_len" in card for card in cards.values()):
            raise DistaffError(f"{url} does not serve '{name}'. Set {key} to: {', '.join(cards)}")
        log.info("%s does not list '%s'. Requests will name that model anyway", url, name)
    named_card = cards.get(name, {})
    # A LoRA adapter has its base model's tokenizer and context.
    card = cards.get(named_card.get("parent"), named_card)
    source = card.get("root") or name
    return ServedModel(name, source, card.get("max_model_len"), card.get("owned_by"), card is not named_card)
