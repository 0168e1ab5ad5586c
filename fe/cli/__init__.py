"""The `fe` command. The module of a command is imported only when it is chosen."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

import fe
from fe._core.errors import did_you_mean
from fe._core.origin import user_origin
from fe.cli._errors import UsageError, is_refusal, message_of, plain_warnings, users_traceback

__all__ = ["main"]

_COMMANDS = {
    "train": "fit the Estimator of a script's get_estimator",
    "test": "run the Estimator of a script's get_estimator on its test data",
    "run": "call a script's fastestimator_run, or else train",
    "check": "look for mistakes and print the graph with shapes, without training",
    "predict": "run an exported bundle on a folder, a table or arrays",
    "plot": "draw the results of a search",
    "verify": "check the files that a report names, and its signature",
    "sign": "sign a report, and with it all the files that it names",
    "diff": "show how two runs differ",
    "history": "list past runs",
    "logs": "draw the curves in log files",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default the process's own, and return its exit code.

    The code is 0 for success, 1 if the work failed, 2 for a mistake in the command line, and 130 after Ctrl-C. A code
    given to `sys.exit`, such as 143 after SIGTERM, is passed on.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    name = " ".join(["fe", *(word for word in words[:1] if word in _COMMANDS)])
    try:
        with plain_warnings(name, user_origin()):
            code = _dispatch(words)
        sys.stdout.flush()
        return code
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"{name}: interrupted. {message_of(stop)}".rstrip(), file=sys.stderr)
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_left():
            return 141
        if is_refusal(error):
            print(f"{name}: error: {message_of(error)}", file=sys.stderr)
        else:
            traceback.print_exception(type(error), error, users_traceback(error))
        return 2 if isinstance(error, UsageError) else 1


def _dispatch(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        parser = _overview()
        parser.parse_args(words)
        parser.print_help(sys.stderr)
        return 2
    name = words[0]
    if name not in _COMMANDS:
        raise UsageError(
            f"There is no command {name!r}.{did_you_mean(name, _COMMANDS)} The commands are {', '.join(_COMMANDS)}."
        )
    command = importlib.import_module(f"{__name__}._commands.{name}")
    summary = _COMMANDS[name]
    parser = argparse.ArgumentParser(
        f"fe {name}", description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    command.configure(parser)
    if parser.get_default("script_flags") is None:
        return command.run(parser.parse_args(words[1:]))
    args, rest = parser.parse_known_args(words[1:])
    args.script_flags = rest
    return command.run(args)


def _overview() -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "fe",
        usage="fe COMMAND [options]",
        description=f"{fe.__doc__}\n\ncommands:\n{commands}",
        epilog="fe COMMAND --help describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fe {fe.__version__}")
    return parser


def _reader_left() -> bool:
    """Whether standard output is a pipe that its reader closed, as `head` does. If so, further output is dropped."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False
