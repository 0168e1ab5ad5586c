"""Scripts pass these parameters by position and rely on their defaults. New ones may only be added at the end."""

import importlib
import inspect
from pathlib import Path

import pytest

import fe.backend

LINES = (Path(__file__).parent / "signatures.txt").read_text().splitlines()


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition("(")[0])
def test_signature(line):
    path, _, promised = line.partition("(")
    package, _, name = path.rpartition(".")
    module = importlib.import_module(f"fe.{package}")
    assert name in module.__all__
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    plain = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    count = next(n for n in range(len(plain) + 1) if len(", ".join(plain[:n])) >= len(promised) - 1)
    assert ", ".join(plain[:count]) + ")" == promised
    assert all("=" in extra for extra in plain[count:])


def test_the_backend_exports_nothing_else():
    assert set(fe.backend.__all__) == {line[8:].partition("(")[0] for line in LINES if line.startswith("backend.")}
