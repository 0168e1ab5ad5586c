"""`fe run SCRIPT`."""

import argparse

from fe.cli._errors import UsageError
from fe.cli._flags import takes
from fe.cli._options import FIT, add_options, chosen
from fe.cli._script import call_entry, find_entry, make_estimator


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_options(parser, FIT)


def run(args: argparse.Namespace) -> int:
    """Call the script's `fastestimator_run`, or without one fit its Estimator."""
    name, function = find_entry(args, "fastestimator_run", "get_estimator")
    if name == "get_estimator":
        estimator = make_estimator(args, *FIT, function=function)
        estimator.fit(**chosen(args, FIT))
        return 0
    for option in FIT:
        if getattr(args, option) is not None and not takes(function, option):
            raise UsageError(f"--{option} has no effect, since {name} calls fit itself and has no such parameter.")
    call_entry(function, args, *FIT)
    return 0
