"""Ask the user for the words of a recorded command that were hidden."""

import getpass
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from fe._core.secrets import MASK
from fe._report.document import printable
from fe._report.provenance import command_tag


def ask_for_hidden(code: Mapping[str, Any]) -> list[str]:
    """The whole command of a record's `code`. Answers are not echoed, or without a terminal are lines of the input."""
    words = list(code["command"])
    for place, word in enumerate(code["command"]):
        if MASK not in word:
            continue
        start = word.removesuffix(MASK) if word.index(MASK) == len(word) - len(MASK) else ""
        shown = printable(shlex.join(code["command"][max(place - 1, 0) : place + 1]))
        prompt = (
            f"Hidden in the command, {'the value' if start or word == MASK else 'the whole last word'} of {shown}: "
        )
        if sys.stdin.isatty():
            answer = getpass.getpass(prompt)
        else:
            print(prompt, file=sys.stderr)
            answer = sys.stdin.readline().rstrip("\r\n")
        if not answer:
            raise ValueError(f"Cannot train again without the hidden text of {shown}. Type it, or pipe in a line each.")
        words[place] = start + answer
    if code.get("command_tag") and command_tag(words) != code["command_tag"]:
        print("That is not the text that the run was given. If only a credential is new, no harm is done.", flush=True)
    return words
