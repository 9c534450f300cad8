"""Keeps a verifiers environment from calling a vendor's cloud that the config does not name."""

import ipaddress
import json
import os
from typing import Any
from urllib.parse import urlsplit

from envlib import DistaffError

_NO_DEFAULT = "disabled://set-env.allow_remote"


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def disable_default_endpoints() -> None:
    """Make the clients that an environment's code builds without an address fail before they connect."""
    for variable in ("PRIME_INFERENCE_URL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        os.environ.setdefault(variable, _NO_DEFAULT)


def check_endpoint(what: str, url: str, options: dict[str, Any]) -> None:
    """Raise a `DistaffError` unless a model's URL is on this machine, or was given by the user."""
    chosen = json.dumps(options) + os.environ.get("OPENAI_BASE_URL", "") + os.environ["PRIME_INFERENCE_URL"]
    is_default = url.startswith(_NO_DEFAULT)
    if is_default or not (is_loopback(url) or url.rstrip("/") in chosen):
        raise DistaffError(
            f"{what} would call {'its vendor by default' if is_default else url}. Give it a server in "
            "env.options, or set env.allow_remote"
        )
