"""The usual forms of passwords and tokens, which are never stored, and the slow hash that stands for hidden text."""

import functools
import hashlib
import re
from collections.abc import Collection, Sequence

MASK = "***"
SEALED = "scrypt:"

_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|authorization|cookie)(_|$)"
    r"|(^|_)(pwd|pw|pass|auth|sig|signature|pat)$"
    r"|(^|(api|access|account|private|license|subscription|encryption|ssh|wandb|comet|openai)_?)key(_|$)"
)
_NAMED = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\s*[=:]\s*""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token) +)?[^\s&;,"'}]+""", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)(?:[^\s/?#:]+(?=@)|[^\s/:]*:(?!\d+[/?#])\S*(?=@))")
_KNOWN_FORMS = re.compile(
    r"\b(?:(?:hf_|gh[opsur]_)[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|sk-|xox[abprs]-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_USUAL_IN_CODE = re.compile(
    r"key(_.*)?|(.*_)?(pass|(pad|bos|eos|unk|oov|sep|cls|mask|start|end)_token|token_(key|ids?|type.*))", re.IGNORECASE
)
_LITERAL = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)["']?\]?(?:: ?str)? *[:=] *[rbf]?(["'])(?P<value>(?:(?!\2).)+)\2"""
)
_SETTING = re.compile(  # A line of a shell script or a YAML file, or of a diff of one.
    r"""^[-+ \t]*(?:export )?(?P<name>\w[\w.-]*)(?:=|: +)(?P<value>(?!str\b|None\b)[^\s"'(),]+)[ \t\r]*$""",
    re.MULTILINE,
)
_URL = re.compile(r"""://[^\s"']+""")


@functools.lru_cache(maxsize=4096)
def seal(digest: str) -> str:
    """A SHA-256 in a form against which each guess of the content takes 16 MiB and tens of milliseconds."""
    if digest.startswith(SEALED):
        return digest
    return SEALED + hashlib.scrypt(digest.encode(), salt=b"fe hidden text", n=2**14, r=8, p=1, dklen=32).hex()


def same_hash(one: str | None, other: str | None) -> bool:
    """Whether two hashes are of the same content. Either may be sealed."""
    if one and other and one.startswith(SEALED) != other.startswith(SEALED):
        return seal(one) == seal(other)
    return one == other


def among(digests: Collection[str | None], others: Collection[str | None]) -> bool:
    """Whether `others` holds the content of each of `digests`."""
    return all(one in others or any(same_hash(one, other) for other in others) for one in digests)


def same_hashes(digests: Collection[str | None], others: Collection[str | None]) -> bool:
    """Whether two sets of files have the same contents, whatever their paths."""
    return len(digests) == len(others) and among(digests, others) and among(others, digests)


def same_code(digests: Collection[str | None], others: Collection[str | None]) -> bool:
    """Likewise for a script and its modules, of which one process may have imported more than the other."""
    counts = {sum(str(one).startswith(SEALED) for one in some) for some in (digests, others)}  # Settings files too.
    is_alike = bool(digests) == bool(others) and len(counts - {0}) < 2
    return is_alike and (among(digests, others) or among(others, digests))


def tag(text: str) -> str:
    """A short seal of `text`, which follows what is shown of it so that a change can be noticed."""
    return "#" + seal(hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()).removeprefix(SEALED)[:12]


def _is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[.-]", "_", name.lstrip("-"))
    return bool(_SECRET_NAME.search(words.lower()))


def _mask_text(text: str, found: list[str]) -> str:
    def hide(match: re.Match[str]) -> str:
        found.append(match[0])
        return MASK

    text = _KNOWN_FORMS.sub(hide, _URL_USER.sub(hide, text))
    start = 0
    while named := _NAMED.search(text, start):
        start = named.end()
        if _is_secret(named["name"]) and (value := _VALUE.match(text, start)):
            text = text[:start] + hide(value) + text[value.end() :]
    return text


def _mask_arguments(arguments: Sequence[str], found: list[str]) -> list[str]:
    masked, hide_next = [], False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        is_secret = bool(re.fullmatch(r"[\w.+-]+", name)) and _is_secret(name)
        if hide_next and not argument.startswith("--"):
            found.append(argument)
            masked.append(MASK)
        elif equals and is_secret:
            found.append(value)
            masked.append(f"{name}={MASK}")
        else:
            masked.append(_mask_text(argument, found))
        hide_next = is_secret and not equals and name.startswith("-")
    return masked


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line with the values of flags such as `--token`, and the credentials in URLs, replaced by stars."""
    return _mask_arguments(arguments, [])


def mask_text(text: str, arguments: Sequence[str] = ()) -> str:
    """`text` without anything that looks like a secret, nor those that the command line `arguments` holds."""
    found: list[str] = []
    _mask_arguments(arguments, found)
    for secret in sorted(found, key=len, reverse=True):
        if len(secret) > 3:  # A shorter one would blot out ordinary words and numbers.
            text = text.replace(secret, MASK)
    return _mask_text(text, [])


def is_secret(name: object) -> bool:
    """Whether a variable or an argument of this name holds a credential. In code, `key` and `pad_token` do not."""
    return isinstance(name, str) and _is_secret(name) and not _USUAL_IN_CODE.fullmatch(name.rpartition(".")[2])


def mask_source(text: str) -> str:
    """Code without the credentials in its URLs, tokens of a known form, or the literals given to names of secrets."""

    def hide(match: re.Match[str]) -> str:
        if not is_secret(match["name"]):
            return match[0]
        return text[match.start() : match.start("value")] + MASK + text[match.end("value") : match.end()]

    text = _KNOWN_FORMS.sub(MASK, _URL.sub(lambda url: _mask_text(url[0], []), text))
    for pattern in (_LITERAL, _SETTING):
        text = pattern.sub(hide, text)
    return text
