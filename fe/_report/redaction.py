"""Keep credentials out of a record."""

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"

_NAME = (
    r"(?:password|passwd|secret|secret[_-]?key|api[_-]?key|access[_-]?key"
    r"|(?:access|auth|api|hf|hub|github|bearer)[_-]?token|(?<![a-z_])token)"
)
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"""({_NAME}["']?\]?(?:: ?str)? *[:=] *)(["'])[^"'\n]+\2""", re.IGNORECASE)
# A password may hold a slash. A port, which is followed by one, is no password.
_USER = re.compile(r"""://(?:[^\s/:"']*:(?!\d+/)[^\s"']{0,500}|[^\s/"']{1,500})@""")
_QUERY = re.compile(
    r"""([?&;][\w-]{0,40}(?:token|key|secret|password|pwd|signature|sig|credential|auth)=)[^\s&;"']+""", re.IGNORECASE
)
_URL = re.compile(r"""://[^\s"']+""")


def is_secret(name: Any) -> bool:
    """Whether an argument or option of this name holds a credential."""
    return isinstance(name, str) and bool(_SECRET_NAME.search(name))


def clean_urls(value: Any) -> Any:
    """Plain data in whose strings no URL has a user, a password, or a token in its query."""
    if isinstance(value, str):
        if "://" not in value:
            return value
        return _URL.sub(lambda url: _QUERY.sub(rf"\1{MASK}", _USER.sub(f"://{MASK}@", url[0])), value)
    if isinstance(value, dict):
        return {clean_urls(key): clean_urls(item) for key, item in value.items()}
    return [clean_urls(item) for item in value] if isinstance(value, list | tuple) else value


def clean_source(text: str) -> str:
    """Source text without the credentials in URLs, or the literals that are assigned to names such as `password`."""
    return _ASSIGNMENT.sub(rf"\1\2{MASK}\2", clean_urls(text))


def clean_command(words: Sequence[str]) -> list[str]:
    """A command's words without the values of options such as `--password`."""
    cleaned = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if before.startswith("-") and "=" not in before and is_secret(before):
            cleaned.append(MASK)
        else:
            cleaned.append(f"{name}={MASK}" if equals and is_secret(name) and "://" not in name else clean_source(word))
    return cleaned
