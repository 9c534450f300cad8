"""Field types that several config sections share, and helpers for devices, dtypes and URLs."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from envlib.runtime.redaction import TOKEN_VARIABLE

LOOPBACK = "127.0.0.1"
API_PORT = 8000
INFERENCE_PORT = 9001
MUTABLE_ON_RESUME = "free"
"""Put this in a key's `Annotated` type to allow the key to change when a run is resumed."""
USER_CODE = "code"
"""Put this in the `Annotated` type of a key that names the user's code, such as `FILE.py:name` or a list of
them. The files are looked for next to the config, and an edit of them is noticed when a run is resumed."""

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Dtype = Annotated[Literal["auto", "float32", "bfloat16"], AnyCase]
_DEVICE_HELP = "`cpu`, `cuda` or `cuda:N`. `auto` uses a GPU if there is one."
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$", description=_DEVICE_HELP), AnyCase]
Listed = BeforeValidator(
    lambda value: str(value).replace(",", " ").split() if isinstance(value, str | int) else value
)
"""Lets a list be written as a single value, or as several values separated by commas or spaces."""


def first_gpu(device: str) -> int:
    """Return the GPU index in a device name such as `cuda:1`, or 0 if the name has none."""
    return int(device.partition(":")[2] or 0)


def resolve_dtype(name: str, native_bf16: bool) -> str:
    """Replace `auto` by a dtype name. `native_bf16` says whether the device is a GPU that supports bf16."""
    if name != "auto":
        return name
    return "bfloat16" if native_bf16 else "float32"


def _validate_host(value: str) -> str:
    try:
        return LOOPBACK if value.lower() == "localhost" else str(ipaddress.ip_address(value))
    except ValueError:
        raise ValueError("must be an IP address of this machine, or 0.0.0.0 for all of them") from None


Host = Annotated[
    str,
    AfterValidator(_validate_host),
    Field(description=f"The address to listen on. A non-loopback address needs `{TOKEN_VARIABLE}`."),
]


def url_of(host: str, port: int) -> str:
    """Return the URL at which a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def loopback_url(port: int) -> str:
    return url_of(LOOPBACK, port)


def _validate_server_url(url: str) -> str:
    url = url.strip().rstrip("/").removesuffix("/v1")
    if not re.fullmatch(r"(?i)https?://[^\s@/]+(/\S*)?", url):
        raise ValueError("each address must look like http://HOST:PORT, with no user or password")
    return url


ServerUrl = Annotated[str, AfterValidator(_validate_server_url)]


class Section(BaseModel):
    """The base class of every config section.

    Unknown keys are refused, because a misspelt key would otherwise be ignored silently.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())
