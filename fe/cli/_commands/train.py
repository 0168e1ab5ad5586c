"""`fe train SCRIPT`."""

import argparse

from fe.cli._options import FIT, add_options, chosen
from fe.cli._script import make_estimator


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_options(parser, FIT)


def run(args: argparse.Namespace) -> int:
    """Fit the script's Estimator."""
    estimator = make_estimator(args, *FIT)
    estimator.fit(**chosen(args, FIT))
    return 0
