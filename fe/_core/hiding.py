"""Keep the code, numbers and known text of a script, a command or a message, and hide all its other text."""

import ast
import builtins
import errno
import functools
import importlib.util
import io
import keyword
import linecache
import os
import re
import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fe._core.origin import PACKAGE, installed_folders
from fe._core.secrets import MASK, is_secret, mask_arguments, mask_source, mask_text

_COMMON = re.compile(
    r"!?(train|eval|test|infer)|run|__main__|cpu|cuda(:\d)?|mps|min|max|mean|sum|none|auto|[Tt]rue|[Ff]alse|None|utf-8"
    r"|ada(delta|grad|m|max|mw)|rmsprop|sgd|relu|gelu|tanh|sigmoid|softmax|same|valid|[rwa]b?|[^\w]{0,3}"
    r"|((torch|tf|np)\.)?(b?float|u?int)(8|16|32|64)|--[a-z]+([-_][a-z]+)*"
)
_BUILT_IN_WORDS = (
    "division modulo subscriptable unhashable unsupported operand literal convert concatenate unpack recursion depth "
    "exceeded operands broadcast together reshape multiplied mat1 mat2 singleton dimension cuda cudnn allocate gib mib "
    "capacity assert triggered backend scalar double overflow codec decode truncated identify"
)
"""Words of the errors that Python, NumPy and the frameworks raise from compiled code, whose source is not at hand."""
_NUMBER = re.compile(r"[-+]?(\d{1,10}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_NAME = re.compile(r"(?=.{1,32}$)([a-z_]+|[A-Z_]+|[A-Z][a-z]+)\d?")
_BUCKET = re.compile(r"(s3a?|gc?s|az|abfss?|hdfs|dbfs|file|memory)://")
_QUOTED = r"""(?<!\w)b?(?P<quote>["'])(?P<inner>(?:\\.|(?!(?P=quote))[^\\\n])*)(?P=quote)"""
_PLACE = r"(?P<place>(?P<file>/\S+\.py):(?P<line>\d+)): .*"


@dataclass(frozen=True)
class Visible:
    """The text that may be written down.

    Attributes:
        known: What the run itself uses: its keys, names and the arguments of fe's own parts.
        paths: Also the paths of files and folders. That depends on the disk, so it may differ between processes.
        everything: The user has asked for all text. What looks like a credential is hidden even so.
    """

    known: frozenset[str] = frozenset()
    paths: bool = True
    everything: bool = False

    def shows(self, text: str) -> bool:
        """Whether `text` may be shown."""
        if self.everything:
            return True
        if "://" in text:
            return not set("@?#") & set(text) and (text in self.known or bool(_BUCKET.match(text)))
        return text in self.known or bool(_COMMON.fullmatch(text)) or (self.paths and _is_path(text))

    def shows_key(self, text: str) -> bool:
        """Whether `text` may be shown as a key of a dict, where a plain word is a name."""
        return bool(_NAME.fullmatch(text)) or self.shows(text)


_VISIBLE: ContextVar[Visible | None] = ContextVar("visible", default=None)


@contextmanager
def showing(visible: Visible | None) -> Iterator[None]:
    """Within the block, `describe` and the functions here show no other text than `visible`."""
    token = _VISIBLE.set(visible)
    try:
        yield
    finally:
        _VISIBLE.reset(token)


def shown_now() -> Visible | None:
    """That of the innermost `showing`."""
    return _VISIBLE.get()


def _visible() -> Visible:
    return _VISIBLE.get() or Visible()


def _is_path(text: str) -> bool:
    """Whether `text` names a file or folder, or a file with a suffix in a folder that exists."""
    path = os.path.expanduser(text) if text.startswith("~/") else text
    folder, name = os.path.split(path)
    is_file_name = re.fullmatch(r"[\w.-]+\.[a-z]\w{0,7}", name)
    return os.path.exists(path) or bool(is_file_name and folder.strip("/") and os.path.isdir(folder))


# Code


def hide_source(source: str) -> str:
    """Python code without its comments and hidden strings. Each line keeps its number."""
    visible = _visible()
    if visible.everything:
        return mask_source(source)
    starts = [0]
    for line in io.StringIO(source):
        starts.append(starts[-1] + len(line))
    pieces, done = [], 0
    try:
        for (row, column), (last_row, last_column), stand_in in _hidden_spans(source, visible):
            pieces += [source[done : starts[row - 1] + column], stand_in]
            done = starts[last_row - 1] + last_column
    except (tokenize.TokenError, SyntaxError):
        return MASK
    return mask_source("".join([*pieces, source[done:]]))


def _hidden_spans(source: str, visible: Visible) -> Iterator[tuple[tuple[int, int], tuple[int, int], str]]:
    """The start and end of each piece to hide, and what takes its place."""
    before, brackets, formats = ["", ""], [""], []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind, text = tokenize.tok_name[token.type], token.string
        if kind.endswith("STRING_START"):  # From Python 3.12 on, an f-string is several tokens.
            formats.append(token.start)
        elif kind.endswith("STRING_END"):
            start = formats.pop()
            if not formats:
                yield start, token.end, _stand_in("f", '"', token.end[0] - start[0])
        elif formats or kind == "NL":
            continue
        elif kind == "COMMENT":
            yield token.start, token.end, f"# {MASK}"
            continue
        elif kind == "ERRORTOKEN" and text.strip():
            raise SyntaxError(text)
        elif kind == "STRING":
            prefix = text[: len(text) - len(text.lstrip("rRbBfFuU"))]
            is_indexed = before[0] in (")", "]") or (before[0].isidentifier() and not keyword.iskeyword(before[0]))
            is_key = (before[1] == "[" and is_indexed) or (brackets[-1] == "{" and before[1] in "{,")
            is_key &= token.line[token.end[1] :].lstrip()[:1] in (":", "]")
            shows = visible.shows_key if is_key else visible.shows
            if set(prefix.lower()) & set("fb") or not shows(ast.literal_eval(text)):
                yield token.start, token.end, _stand_in(prefix, text[-1], token.end[0] - token.start[0])
        elif kind == "OP" and text in "([{":
            brackets.append(text)
        elif kind == "OP" and text in ")]}" and brackets[-1]:
            brackets.pop()
        before = [before[1], text]


def _stand_in(prefix: str, quote: str, breaks: int) -> str:
    quote *= 3 if breaks else 1
    return prefix + quote + MASK + "\n" * breaks + quote


def hide_strings(text: str) -> str:
    """Text that reads like code, without the quoted strings that are hidden."""
    shows = _visible().shows
    return re.sub(_QUOTED, lambda found: found[0] if shows(found["inner"]) else f"'{MASK}'", text)


def hide_repr(text: str) -> str:
    """What an object says of itself, but for its numbers, known text, and the names of classes and arguments."""
    visible = _visible()

    def hide(found: re.Match[str]) -> str:
        word, after = found["inner"] if found["quote"] else found[0], text[found.end() :]
        is_name = not found["quote"] and re.fullmatch(r"[\w.]+", word) and re.match(r"\(|=[^=,)\s]", after)
        return found[0] if is_name or _NUMBER.fullmatch(word) or visible.shows(word) else MASK

    return re.sub(rf"{_QUOTED}|[^\s()\[\]{{}}<>,=]+", hide, text)


def _source_line(file: str, number: int) -> str:
    """A line of a file. It is hidden as part of the whole, since it may lie within a string."""
    lines = linecache.getlines(file)
    if not _is_library(file):
        lines = hide_source("".join(lines)).split("\n")
    return "".join(lines[number - 1 : number]).strip()


def _is_library(file: str) -> bool:
    return file.startswith((PACKAGE, *installed_folders()))


# Command lines


def hide_command(words: Sequence[str]) -> list[str]:
    """A command line with its flags, numbers and known text."""
    visible = _visible()

    def value(text: str) -> str:
        numbers = all(_NUMBER.fullmatch(part.strip()) for part in text.strip("[]()").split(","))
        return text if numbers or visible.shows(text) else MASK

    def hide(word: str, before: str) -> str:
        if value(word) == word or re.fullmatch(r"-[A-Za-z]|--[a-z][a-z_.-]*\d{0,2}([_.-][a-z]+\d{0,2})*", word):
            return word
        if before == "-m" and re.fullmatch(r"[\w.]+", word) and importlib.util.find_spec(word.partition(".")[0] or "_"):
            return word
        named = re.fullmatch(r"((?:--[a-zA-Z][\w.-]*|\+?[a-z_.]+|[A-Z_]+)=)([^=].*)", word, re.DOTALL)
        return named[1] + value(named[2]) if named else MASK

    return [hide(word, before) for word, before in zip(mask_arguments(words), ["", *words], strict=False)]


# Errors


def hide_message(text: str, error: BaseException | None = None) -> str:
    """A message with its numbers, its known text, and the words that fe and the libraries behind `error` use."""
    visible, arguments = _visible(), [str(word) for word in sys.argv[1:]]
    if visible.everything:
        return mask_text(text, arguments)
    names, words, values = _clues(error)
    values += [*os.environ.values(), *(word.partition("=")[2] or word for word in arguments)]
    for value in sorted({value for value in values if len(value) > 3 and value in text}, key=len, reverse=True):
        if not (visible.shows(value) or _NUMBER.fullmatch(value)):
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", MASK, text)

    def is_known(word: str) -> bool:
        return word in names or bool(_NUMBER.fullmatch(word)) or visible.shows(word)

    def is_public(word: str) -> bool:
        if re.fullmatch(r"\d{1,6}(x\d{1,6})+|\d{1,3}(st|nd|rd|th|[a-z])", word):
            return True
        return is_known(word) or word.lower() in words or word.lower() in _own_words()

    def hide(found: re.Match[str]) -> str:
        if found["place"] and os.path.isfile(found["file"]):
            return f"{found['place']}: {_source_line(found['file'], int(found['line']))}"
        if found["quote"]:
            return found[0] if is_known(found["inner"]) else f"'{MASK}'"
        core = found[0].rstrip(".:")
        is_plain = re.fullmatch(r"[\w.'`%*/-]+", core) and all(map(is_public, re.findall(r"\w+", core)))
        return found[0] if is_known(core) or is_plain else MASK + found[0][len(core) :]

    return re.sub(rf"{_PLACE}|{_QUOTED}|[^\s()\[\]{{}}<>,;=]+", hide, mask_text(text, arguments))


def hide_skipped(sample: Mapping[str, Any]) -> dict[str, Any]:
    """The record of a skipped sample, without the credentials in its file's name or the other text of its error."""
    plain: dict[str, Any] = {key: mask_text(item) if isinstance(item, str) else item for key, item in sample.items()}
    kind, colon, message = plain["error"].partition(": ")
    return {**plain, "error": kind + colon + hide_message(message)}


def hide_traceback(error: BaseException) -> str:
    """The lines of code that led to `error`, and to the errors behind it, each with its message."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.insert(0, link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    parts = []
    for link in chain:
        lines = ["Traceback (most recent call last):"]
        for frame in traceback.extract_tb(link.__traceback__):
            lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
            lines.append(f"    {_source_line(frame.filename, frame.lineno or 0)}")
        parts.append("\n".join([*filter(str.strip, lines), hide_error(link)]))
    return "\n\nThat led to:\n\n".join(parts)


def hide_error(error: BaseException) -> str:
    """The error's type, and what may be shown of its message and notes."""
    message = ""
    with suppress(Exception):
        message = hide_message("\n".join([str(error), *getattr(error, "__notes__", ())]).strip(), error)
    return type(error).__name__ + (f": {message}" if message else "")


def _clues(error: BaseException | None) -> tuple[set[str], set[str], list[str]]:
    """Of the code that raised `error`: its names, the words in its libraries' strings, and the user's own strings."""
    names, words, values = set(vars(builtins)), set[str](), list[str]()
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        code = frame.f_code
        names.update(name for name in (*code.co_names, *code.co_varnames, code.co_name) if not is_secret(name))
        names.update(type(value).__name__ for value in frame.f_locals.values())
        if _is_library(code.co_filename):
            words |= _words(text for text in code.co_consts if isinstance(text, str))
        else:
            values += [value for value in (*frame.f_locals.values(), *frame.f_globals.values()) if type(value) is str]
    return names, words, values


def _words(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in re.findall(r"[a-z_]\w*", text.lower())}


@functools.cache
def _own_words() -> set[str]:
    """The words of fe's source and of the system's error messages, which anybody can read."""
    sources = (path.read_text(encoding="utf-8") for path in Path(PACKAGE).rglob("*.py"))
    return _words(sources) | _words([_BUILT_IN_WORDS, *map(os.strerror, errno.errorcode)])
