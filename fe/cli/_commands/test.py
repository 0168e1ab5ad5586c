"""`fe test SCRIPT`."""

import argparse

from fe.cli._options import TEST, add_options, chosen
from fe.cli._script import make_estimator


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_options(parser, TEST)


def run(args: argparse.Namespace) -> int:
    """Run the script's Estimator on its test data."""
    estimator = make_estimator(args, *TEST)
    estimator.test(**chosen(args, TEST))
    return 0
