"""`fe train SCRIPT`."""

import argparse

from fe.cli._options import FIT, add_options, train_with


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_options(parser, FIT)


def run(args: argparse.Namespace) -> int:
    """Fit the script's Estimator, or without one call its `fastestimator_run`."""
    train_with(args, "get_estimator", "fastestimator_run")
    return 0
