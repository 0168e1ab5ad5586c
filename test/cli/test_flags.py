import enum
import json
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fe.cli._errors import UsageError
from fe.cli._flags import read_arguments


class Size(enum.Enum):
    SMALL = 1


def entry(
    epochs=2,
    lr=0.1,
    name="run",
    fast=False,
    anything=None,
    shape=(1, 2),
    limit: int | None = 5,
    widths: list[int] | None = None,
    folder: Path = Path(),
    kind: Literal["a", "b"] = "a",
    size=Size.SMALL,
): ...


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--epochs 3", 3),
        ("--epochs=1e3", 1000),
        ("--epochs None", None),
        ("--lr 1", 1.0),
        ("--lr -1e-3", -0.001),
        ("--name 007", "007"),
        ("--name=--x", "--x"),
        ("--fast", True),
        ("--fast False", False),
        ("--anything 2024_01", "2024_01"),
        ("--anything [1,'a']", [1, "a"]),
        ("--anything data/x.csv", "data/x.csv"),
        ("--anything print(1)", "print(1)"),
        ("--shape 3 4 5", (3, 4, 5)),
        ("--shape 3,4", (3, 4)),
        ("--limit None", None),
        ("--widths 8", [8]),
        ("--folder a/b", Path("a/b")),
        ("--kind b", "b"),
        ("--size SMALL", Size.SMALL),
    ],
)
def test_a_value_gets_the_type_of_its_parameter(words, value):
    (found,) = read_arguments(entry, words.split())[1].values()
    assert (found, type(found)) == (value, type(value))


@given(st.integers(), st.floats(allow_nan=False), st.text().filter(lambda text: text not in ("None", "null")))
def test_numbers_and_text_arrive_unchanged(epochs, lr, name):
    flags = ["--epochs", str(epochs), "--lr", repr(lr), f"--name={name}"]
    assert read_arguments(entry, flags) == ([], {"epochs": epochs, "lr": lr, "name": name})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epoch 3", r"Did you mean 'epochs'\? Its flags are:\n  --epochs \(2\)\n  --lr \(0.1\)"),
        ("--epochs many", "takes a number"),
        ("--epochs", "needs a value"),
        ("--limit 1.5", "takes a whole number or None"),
        ("--fast maybe", "true or false"),
        ("--kind c", "one of a, b"),
        ("--widths 1 x", "a list in which each item is a whole number"),
        ("--name a b", "takes one value"),
        ("stray", "belongs to no flag"),
    ],
)
def test_a_wrong_flag_is_explained(words, message):
    with pytest.raises(UsageError, match=message):
        read_arguments(entry, words.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_a_file(tmp_path, encoding):
    (file := tmp_path / "h.json").write_text(json.dumps({"epochs": 7, "lr": "1e-2", "shape": [3]}), encoding)
    assert read_arguments(entry, ["--epochs", "9"], str(file))[1] == {"epochs": 9, "lr": 0.01, "shape": (3,)}


@pytest.mark.parametrize(("text", "message"), [("{", "not valid JSON"), ("[]", "one object"), ('{"lrr": 1}', "'lr'")])
def test_a_wrong_file_is_explained(tmp_path, text, message):
    (file := tmp_path / "h.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_arguments(entry, [], str(file))


def test_required_and_open_ended_parameters():
    def function(data, /, **rest): ...

    assert read_arguments(function, ["--data", "d", "--drop-rate", "0.5"]) == (["d"], {"drop_rate": 0.5})
    with pytest.raises(UsageError, match="no default for --data"):
        read_arguments(function, [])


def typed(
    size: int = 8,
    rate: float = 0.5,
    name: str = "",
    pair: tuple[int, str] = (1, ""),
    widths=(2, 2),
    on=False,
    weights: dict[int, float] | None = None,
    blocks: list[list[int]] | None = None,
):
    pass


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("size", 4.0, 4),
        ("rate", 1, 1.0),
        ("name", 2024, "2024"),
        ("pair", ["3", 4], (3, "4")),
        ("widths", ["8", 4.0, 0.5], (8, 4, 0.5)),
        ("on", 0, False),
        ("weights", {"0": "1e-3", "1": 2}, {0: 0.001, 1: 2.0}),
        ("weights", None, None),
        ("blocks", [["1"], [2.0]], [[1], [2]]),
        ("blocks", '[["1"], [2.0]]', [[1], [2]]),
        *((name, given, UsageError) for name, given in [("size", 4.5), ("size", True), ("size", [1]), ("on", 2)]),
        ("blocks", [["x"]], UsageError),
    ],
)
def test_hyperparameters_take_the_types_of_the_parameters(tmp_path, name, given, expected):
    (tmp_path / "values.json").write_text(json.dumps({name: given}))
    if expected is UsageError:
        with pytest.raises(UsageError, match=f"'{name}' takes"):
            read_arguments(typed, [], str(tmp_path / "values.json"))
    else:
        assert repr(read_arguments(typed, [], str(tmp_path / "values.json"))[1][name]) == repr(expected)


def configured(lr=0.1, epochs=1, widths=(8,), augment=True, code="", since="", extra=None): ...


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "values.YML",
            "lr: 3e-4\nepochs: 010  # Ten.\nwidths: [4, 2]\naugment: no\ncode: 007\nsince: 2024-01-31\n"
            "extra:\n  decay: 1e-2\n  country: no\n  time: 1:30\n",
        ),
        (
            "values.toml",
            "lr = 3e-4\nepochs = 10\nwidths = [4, 2]\naugment = false\ncode = '007'\nsince = 2024-01-31\n"
            "[extra]\ndecay = 1e-2\ncountry = 'no'\ntime = '1:30'\n",
        ),
    ],
)
def test_hyperparameters_in_yaml_and_toml(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    values = read_arguments(configured, [], str(tmp_path / name))[1]
    assert values.pop("extra") == {"decay": 0.01, "country": "no", "time": "1:30"}
    assert values == {
        "lr": 3e-4,
        "epochs": 10,
        "widths": (4, 2),
        "augment": False,
        "code": "007",
        "since": "2024-01-31",
    }


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.yaml", "lr: 1\nlr: 2", "line 2 sets 'lr' a second time"),
        ("a.yaml", "lr: [1", "not valid YAML.*line 1"),
        ("a.yaml", "extra: !!python/name:builtins.len", "not valid YAML"),
        ("a.yaml", "lr:0.1", "must hold names with values"),
        ("a.toml", "", "it is empty"),
        ("a.toml", "lr: 1", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_file_of_hyperparameters_is_refused(tmp_path, name, text, reason):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=reason):
        read_arguments(configured, [], str(tmp_path / name))
