"""Finds plotly.js in the `plotly` package, so that the page draws its charts without a network."""

import functools
import importlib.util
import re
from pathlib import Path

from envlib.runtime.errors import DistaffError

SCRIPT = "plotly.min.js"


def folder() -> Path:
    """Return the folder that has the script. The package is not imported, because that takes long."""
    spec = importlib.util.find_spec("plotly")
    data = Path(spec.origin).with_name("package_data") if spec and spec.origin else None
    if data is None or not (data / SCRIPT).is_file():
        raise DistaffError("the viewer draws its charts with plotly. Install it: pip install plotly")
    return data


@functools.cache
def inline_style_ids() -> list[str]:
    """Return the ids of the style sheets for maps that the script adds, unless the page has those ids.

    The content security policy would refuse the sheets, with an error in the browser's console.
    """
    ids = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', (folder() / SCRIPT).read_bytes())
    return [one.decode() for one in ids]
