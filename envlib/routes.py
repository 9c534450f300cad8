"""The experts that a mixture-of-experts model chose for each token: joining them, and their wire forms."""

import base64
import bisect
import io
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

Routes = NDArray[np.unsignedinteger[Any]]
"""[tokens, layers, experts per token]. A sequence's last token is never fed back, so it has no row."""


class RouteShape(BaseModel):
    layers: int
    per_token: int
    experts: int


class PackedRoutes(BaseModel):
    """One row's routes. The rows of a group mostly begin alike, so each repeats none of an earlier one."""

    model_config = ConfigDict(extra="forbid")

    like: int = Field(0, ge=0)
    shared: int = Field(0, ge=0)
    """The first `shared` tokens have the routes of row `like`."""
    rest: str
    """Those of the tokens after them, as `encode_routes` writes them."""


def join_routes(history: Routes | None, new: Routes | None) -> Routes | None:
    """Both begin at a sequence's first token. What was recorded stays, since it made the earlier tokens."""
    if history is None or new is None:
        return new if history is None else history
    return np.concatenate([history, new[len(history) :]])


def encode_routes(routes: Routes) -> str:
    """vLLM's form: base64 of a `.npy` file."""
    file = io.BytesIO()
    np.save(file, routes, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode()


def decode_routes(text: str) -> Routes:
    try:
        routes = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    except Exception:  # numpy's parser of headers fails in many ways
        raise ValueError("routes must be base64 of a .npy file") from None
    if routes.ndim != 3 or routes.dtype.kind not in "iu" or 0 in routes.shape[1:]:
        raise ValueError("routes must be integers of the shape [tokens, layers, experts per token]")
    if routes.size and not 0 <= routes.min() <= routes.max() < 1 << 16:
        raise ValueError("routes must be numbers from 0 to 65,535")
    return routes if routes.dtype == np.uint8 else routes.astype(np.uint16)


def pack_routes(tokens: Sequence[list[int]], rows: Sequence[Routes | None]) -> list[PackedRoutes | None]:
    packed: list[PackedRoutes | None] = []
    earlier: list[tuple[list[int], int, Routes]] = []
    for number, (ids, routes) in enumerate(zip(tokens, rows, strict=True)):
        if routes is None:
            packed.append(None)
            continue
        # The row that shares the most tokens with this one is next to it in sorted order.
        place = bisect.bisect(earlier, (ids, number))
        near = earlier[max(0, place - 1) : place + 1]
        shared, like = max(((_shared(routes, other), row) for _, row, other in near), default=(0, 0))
        packed.append(PackedRoutes(like=like, shared=shared, rest=encode_routes(routes[shared:])))
        earlier.insert(place, (ids, number, routes))
    return packed


def unpack_routes(packed: Sequence[PackedRoutes | None]) -> list[Routes | None]:
    rows: list[Routes | None] = []
    for one in packed:
        routes = decode_routes(one.rest) if one else None
        if one and one.shared:
            routes = np.concatenate([rows[one.like][: one.shared], routes])  # type: ignore[index]
        rows.append(routes)
    return rows


def check_routes(
    packed: Sequence[PackedRoutes | None], tokens: Sequence[Sized], model: RouteShape | None
) -> None:
    """Raise a `ValueError` unless these unpack to routes of these tokens, and of the model if it is known."""
    lengths: dict[int, int] = {}
    shape = (model.layers, model.per_token) if model else None
    for row, one in enumerate(packed):
        if one is None:
            continue
        rest = decode_routes(one.rest)
        shape = shape or rest.shape[1:]
        if rest.shape[1:] != shape:
            raise ValueError(f"routes[{row}] has {rest.shape[1:]} layers and experts a token, not {shape}")
        if model and rest.size and rest.max() >= model.experts:
            raise ValueError(f"routes[{row}] names expert {rest.max()}, and the model has {model.experts}")
        if one.shared > lengths.get(one.like, 0):
            raise ValueError(f"routes[{row}] shares more than the earlier row {one.like} has")
        lengths[row] = one.shared + len(rest)
        if lengths[row] >= len(tokens[row]):
            raise ValueError(f"routes[{row}] has {lengths[row]} entries for {len(tokens[row]) - 1} inputs")


def _shared(first: Routes, second: Routes) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero((first[:length] != second[:length]).any(axis=(1, 2)))
    return int(differ[0]) if len(differ) else length
