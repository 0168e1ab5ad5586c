"""The options that `fe train`, `fe test` and `fe run` pass on to `fit` and `test`."""

import argparse
from typing import Any

from fe.cli._errors import UsageError
from fe.cli._flags import read_bool, takes
from fe.cli._script import add_script_arguments, call_entry, find_entry, make_estimator

FIT = ("summary", "warmup", "eager")
TEST = ("summary", "eager")

_SWITCHES = {
    "warmup": "look for mistakes before step 1 (default: true)",
    "eager": "on TensorFlow, run without tf.function (default: false)",
}


def add_options(parser: argparse.ArgumentParser, names: tuple[str, ...]) -> None:
    """Give a command a script and the options `names`."""
    add_script_arguments(parser)
    parser.add_argument("--summary", metavar="NAME", help="the experiment's name")
    for name in names:
        if name in _SWITCHES:
            parser.add_argument(f"--{name}", nargs="?", const="true", metavar="BOOL", help=_SWITCHES[name])


def chosen(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the options `names` that were given, as arguments."""
    given = {name: text for name in names if (text := getattr(args, name)) is not None}
    return {name: read_bool(f"--{name}", text) if name in _SWITCHES else text for name, text in given.items()}


def train_with(args: argparse.Namespace, *entries: str) -> None:
    """Train by the first of `entries` that the script has. `get_estimator` leaves the call of `fit` to us."""
    name, function = find_entry(args, *entries)
    if name == "get_estimator":
        make_estimator(args, *FIT, function=function).fit(**chosen(args, FIT))
        return
    for option in FIT:
        if getattr(args, option) is not None and not takes(function, option):
            raise UsageError(f"--{option} has no effect, since {name} calls fit itself and has no such parameter.")
    call_entry(function, args, *FIT)
