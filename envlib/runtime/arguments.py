"""The argument parser of Distaff's command lines."""

import argparse
import re
import sys
from typing import Any


class ArgumentParser(argparse.ArgumentParser):
    """Refuses `--flag=--`, to which argparse gives an empty list as its value before Python 3.13."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        for argument in sys.argv[1:] if args is None else args:
            if re.fullmatch("--[^=]+=--", argument):
                self.error(f"{argument}: the value of a flag cannot be '--'")
        return super().parse_known_args(args, namespace)
