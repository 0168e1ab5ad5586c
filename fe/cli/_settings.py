"""Read the file of `--hyperparameters`, as the values that JSON has."""

import datetime
import json
import re
import tomllib
from typing import Any

from fe._core.files import as_path
from fe.cli._errors import UsageError

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}
"""As in YAML 1.2. By PyYAML's own rules, 1e-3 is text, 010 is 8, 1:30 is 90 and `no` is false."""


def read_settings(file: str) -> dict[str, Any]:
    """The values by name. The file's suffix tells its format, and any unknown one means JSON."""
    path = as_path(file)
    kind = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}.get(path.suffix.lower(), "JSON")
    try:
        values = {"JSON": json.loads, "YAML": _from_yaml, "TOML": _from_toml}[kind](path.read_bytes())  # type: ignore[operator]
    except OSError as error:
        reason = error.strerror or "there is no such file"
        raise UsageError(f"Cannot read --hyperparameters {path}: {reason}.") from None
    except ValueError as error:
        raise UsageError(f"--hyperparameters {path} is not valid {kind}: {error}.") from None
    if not (isinstance(values, dict) and all(isinstance(name, str) for name in values)):
        wanted = 'one object, such as {"epochs": 2}' if kind == "JSON" else "names with values, such as `epochs: 2`"
        raise UsageError(f"--hyperparameters {file} must hold {wanted}.")
    return values


def _from_toml(content: bytes) -> Any:
    """A date becomes text, as it is on the command line."""

    def as_text(moment: datetime.date | datetime.time) -> str:
        return moment.isoformat()

    text = content.decode("utf-8-sig")
    if not text.strip():
        raise ValueError("it is empty")
    return json.loads(json.dumps(tomllib.loads(text), default=as_text))


def _from_yaml(content: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            names = [key.value for key, _ in node.value]
            for at, (key, _) in enumerate(node.value):
                if key.value in names[:at]:
                    raise ValueError(f"line {key.start_mark.line + 1} sets {key.value!r} a second time")
            return node

    Loader.yaml_implicit_resolvers = {}
    for tag, pattern in _SCALARS.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"), None)
    try:
        return yaml.load(content, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
