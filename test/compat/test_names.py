"""Every name in FastEstimator 1.7's interface, which api.tsv lists, resolves or is documented as left out."""

import ast
import csv
import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fe.compat

ROOT = Path(__file__).parents[2]
with open(Path(__file__).with_name("api.tsv"), encoding="utf-8") as file:
    ROWS = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
SECTION = (ROOT / "docs/migrating.md").read_text(encoding="utf-8").partition("## What is left out")[2]
LEFT_OUT = {
    name
    for line in SECTION.splitlines()
    if line.startswith("| `")
    for name in re.findall("`(.+?)`", line.split("|")[1])
}


def is_left_out(row):
    return bool({row["module"], f"{row['module']}.{row['name']}"} & LEFT_OUT)


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=[f"{row['module']}.{row['name']}" for row in rows])


def check_parameters(function, listed):
    """The listed parameters come first and in order, and a call that gives only the required ones binds."""
    old = ast.parse(f"def f({listed}): ...").body[0].args
    new = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    positional = [one.name for one in new if one.kind <= one.POSITIONAL_OR_KEYWORD]
    assert positional[: len(old.args)] == [one.arg for one in old.args]
    assert {one.arg for one in old.kwonlyargs} <= {one.name for one in new}
    assert not old.vararg or any(one.kind is one.VAR_POSITIONAL for one in new)
    assert not old.kwarg or any(one.kind is one.VAR_KEYWORD for one in new)
    required = {one.arg for one in old.args[: len(old.args) - len(old.defaults)]}
    required |= {one.arg for one, default in zip(old.kwonlyargs, old.kw_defaults, strict=True) if default is None}
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    assert {one.name for one in new if one.default is one.empty and one.kind not in variable} <= required


@each([row for row in ROWS if not is_left_out(row)])
def test_a_name_is_the_object_of_fe_and_takes_the_listed_parameters(row):
    by_attribute = functools.reduce(getattr, row["module"].split("."), importlib.import_module("fastestimator"))
    found = getattr(importlib.import_module(f"fastestimator.{row['module']}"), row["name"])
    assert getattr(by_attribute, row["name"]) is found
    whole = "." not in row["module"] or row["module"].startswith("dataset.data.")
    home = row["module"] if whole else row["module"].rpartition(".")[0]
    assert getattr(importlib.import_module(f"fe.{home}"), row["name"]) is found
    if not row["parameters"].startswith("("):  # Scripts do not construct it.
        tuple_or_function = not inspect.isclass(found) or issubclass(found, tuple)
        check_parameters(found if tuple_or_function else found.__init__, row["parameters"])
    for method, listed in re.findall(r"(?:^|; )(\w+)\((.*?)\)(?=;|$| on )", row["methods"]):
        if f"{row['name']}.{method}" in LEFT_OUT:
            assert not hasattr(found, method)
        elif not isinstance(getattr(found, method), property):
            check_parameters(getattr(found, method), listed)


@each([row for row in ROWS if is_left_out(row)])
def test_a_name_that_is_left_out_says_what_to_use(row):
    assert not int(row["uses"]) or (row["kind"] == "function" and not row["module"].startswith(("op.", "trace.")))
    with pytest.raises(ImportError, match=r"fe has no fastestimator\.\S+ (Use|Download|Call) "):
        exec(f"from fastestimator.{row['module']} import {row['name']}")


def test_all_that_is_documented_as_left_out_is_in_the_table():
    names = {name for row in ROWS for name in (row["module"], f"{row['module']}.{row['name']}")}
    names |= {f"{row['name']}.{method}" for row in ROWS for method in re.findall(r"(\w+)\(", row["methods"])}
    assert LEFT_OUT
    assert names >= LEFT_OUT


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(ImportError, match="Did you mean 'Minmax'"):
        from fastestimator.op.numpyop.univariate import MinMax  # noqa: F401
    import fastestimator

    with pytest.raises(AttributeError, match="fe has no fastestimator.Pipline. Did you mean 'Pipeline'"):
        _ = fastestimator.Pipline
    assert fastestimator.Estimator is fe.Estimator
    assert not hasattr(fe.backend, "_reduce_mean")


def run(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_the_old_names_load_no_framework():
    code = "import sys, fe.compat, fastestimator.backend._abs; from fastestimator.util import *; Data, to_number\n"
    result = run(code + "sys.exit(bool({'torch', 'tensorflow'} & set(sys.modules)))")
    assert (result.returncode, result.stderr) == (0, "")


def test_it_refuses_to_mix_with_fastestimator_itself():
    result = run("import sys, types; sys.modules['fastestimator'] = types.ModuleType('it'); import fe.compat")
    assert "FastEstimator itself is imported already" in result.stderr
