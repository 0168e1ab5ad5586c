import argparse
import functools
from pathlib import Path

import numpy as np
import pytest

from fe._core.secrets import mask_source
from fe._state.describe import describe


class Plain:
    def __init__(self):
        self.size, self.api_key, self._hidden = 3, "abc", 1


def test_values_read_as_typed():
    scale = 2
    first, second = (lambda x: x + 1), (lambda x: lambda y: x * y * scale)
    for value, text in [
        ({"a": (1,), "b": {2, 1}}, "{'a': (1,), 'b': {1, 2}}"),
        (Path("a"), "'a'"),
        (np.float32(0.1), "0.1"),
        (Plain(), "Plain(size=3, api_key=***)"),
        (argparse.Namespace(lr=1, token="abc"), "Namespace(lr=1, token=***)"),
        (functools.partial(round, ndigits=2), "partial(round, ndigits=2)"),
        (type("partial", (functools.partial,), {"__get__": print})(round, 1.5), "partial(round, 1.5)"),  # As on 3.14.
        (first, "lambda x: x + 1"),
        (second(5), "lambda y: x * y * scale [with scale=2, x=5]"),
    ]:
        assert describe(value) == text


def test_large_and_endless_values_are_short_but_distinct():
    endless = []
    endless.append(endless)
    assert "…" in describe(endless)
    texts = {describe(value) for last in "ab" for value in ("a" * 9999 + last, np.array([0] * 999 + [ord(last)]))}
    assert len(texts) == 4
    assert max(map(len, texts)) < 2100


@pytest.mark.parametrize(
    ("source", "masked"),
    [
        ('login(password="a b", user="me")', 'login(password="***", user="me")'),
        ("os.environ['WANDB_API_KEY'] = 'abc'", "os.environ['WANDB_API_KEY'] = '***'"),
        ('hf_token: str = "abc"', 'hf_token: str = "***"'),
        ("+export DB_PASSWORD=abc\n+  secret: abc", "+export DB_PASSWORD=***\n+  secret: ***"),
        ('get("https://me:abc@host/x?sig=abc&n=1")', 'get("https://***@host/x?sig=***&n=1")'),
        ('token = split(text)\nsorted(a, key=len)\nOp(key="y", pad_token="[PAD]")\n    token: str\n', None),
    ],
)
def test_code_loses_its_secrets_and_nothing_else(source, masked):
    assert mask_source(source) == (masked or source)
