"""`fe run SCRIPT`."""

import argparse

from fe.cli._options import FIT, add_options, train_with


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_options(parser, FIT)


def run(args: argparse.Namespace) -> int:
    """Call the script's `fastestimator_run`, or without one fit its Estimator."""
    train_with(args, "fastestimator_run", "get_estimator")
    return 0
