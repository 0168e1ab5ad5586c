"""`fe check SCRIPT`."""

import argparse

from fe.cli._script import add_script_arguments, make_estimator


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Check the script's Estimator, and print its graph."""
    from fe._report.graph import describe_phases

    estimator = make_estimator(args)
    estimator.check()
    print(describe_phases(estimator.system))
    return 0
