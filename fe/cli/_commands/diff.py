"""`fe diff A B`."""

import argparse
import difflib
import json
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fe._report.document import printable
from fe._report.record import RECORD, Record, final_metrics, folder_of, read_record

_FILES_SHOWN = 20
_TIMINGS = ("steps/sec", "epoch_time(sec)", "total_time(sec)")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    for name in "AB":
        parser.add_argument(name.lower(), metavar=name, help="the save_path of a Traceability trace")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if the runs differ")


def run(args: argparse.Namespace) -> int:
    """Print what differs, as A -> B. Times and timings are left out."""
    first, second = (read_record(folder_of(path) / RECORD) for path in (args.a, args.b))
    ours, theirs = _facts(first), _facts(second)
    sections = {title: _changes(ours[title], theirs[title], title == "Metrics") for title in ours}
    sections["Data"] += _file_changes(first, second)
    sections["Code"] += _source_changes(first, second)
    for title, lines in sections.items():
        if lines:
            print("\n  ".join([title, *map(printable, lines)]))
    same = [title.lower() for title, lines in sections.items() if not lines]
    if len(same) == len(sections):
        print("The runs do not differ.")
    elif same:
        print(f"The same in both: {', '.join(same)}.")
    return int(args.exit_code and len(same) < len(sections))


def _facts(record: Record) -> dict[str, dict[str, Any]]:
    """What is compared, by section and name."""
    fit, code, git = (record[part] or {} for part in ("fit", "code", "git"))
    home = os.path.dirname(code.get("script") or "")
    files = {
        "script" if path == code["script"] else os.path.relpath(path, home): digest[:16]
        for path, digest in code.get("files", {}).items()
    }
    return {
        "Outcome": {
            "name": record["name"],
            **{key: fit.get(key) for key in ("status", "error", "epoch", "step")},
            "resumes": len(record["resumes"]),
            "skipped samples": len(record["skipped"]),
        },
        "Arguments": {
            "command": " ".join(code.get("command") or ()),
            "seed": record["seed"],
            **record["settings"],
            **_arguments(record),
            **{f"extra object {name}": text for name, text in record["extra_objects"].items()},
            **{f"card {name}": text for name, text in (record["card"] or {}).items()},
        },
        "Models": _models(record),
        "Data": _data(record),
        "Code": {
            **{f"{name} hash": digest for name, digest in files.items()},
            **{f"git {key}": git.get(key) for key in ("commit", "branch")},
        },
        "Versions": record["packages"],
        "Machine": record["machine"],
        "Metrics": {
            f"{mode} {key}": value
            for mode, keys in final_metrics(record).items()
            for key, value in keys.items()
            if key not in _TIMINGS
        },
    }


def _arguments(record: Record) -> dict[str, str]:
    """By class rather than by place, so that inserting an op does not make all later ones differ."""
    found: dict[str, str] = {}
    orders: dict[str, list[str]] = {}
    counts: Counter[str] = Counter()
    for part in record["parts"]:
        kind = part["place"].rpartition(" ")[0]
        orders.setdefault(f"{kind}s", []).append(part["name"])
        counts[name := f"{kind} {part['name']}"] += 1
        name += f" #{counts[name]}" * (counts[name] > 1)
        found |= {f"{name}: {key}": text for key, text in part["arguments"].items()}
    return {**{kind: ", ".join(names) for kind, names in orders.items()}, **found}


def _models(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for model in record["models"]:
        facts = {key: model[key] for key in ("class", "model_fn", "precision", "parameters", "trainable", "input")}
        facts |= {key.replace("_", " "): (model[key] or "")[:16] for key in ("initial_weights", "final_weights")}
        facts["optimizers"] = "; ".join(model["optimizers"])
        for number, layer in enumerate(model["layers"], 1):
            facts[f"layer {number}"] = f"{layer['class']} {layer['output']} with {layer['parameters']} parameters"
        found |= {f"{model['name']} {key}": value for key, value in facts.items()}
    return found


def _data(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = {"leakage findings": record["leakage"] and len(record["leakage"]["findings"])}
    for entry in record["data"]:
        facts = {"class": entry["class"], "size": entry["size"], "splits": "; ".join(entry["splits"])}
        for key, about in entry["keys"].items():
            facts[f"key {key}"] = f"{about['dtype']} {about['shape']}, content {about['sha256'][:16]}"
            facts |= {f"class {key}={label}": count for label, count in (about["classes"] or {}).items()}
        found |= {f"{entry['label']} {key}": value for key, value in facts.items()}
    return found


def _changes(ours: Mapping[str, Any], theirs: Mapping[str, Any], subtract: bool) -> list[str]:
    lines = []
    for name in {**ours, **theirs}:
        pair = ours.get(name), theirs.get(name)
        if pair[0] != pair[1]:
            texts = [
                "(none)" if one in (None, "") else one if isinstance(one, str) else json.dumps(one) for one in pair
            ]
            lines.append(f"{name}: {' -> '.join(texts)}")
            if subtract and all(isinstance(one, int | float) for one in pair):
                lines[-1] += f" ({theirs[name] - ours[name]:+.4g})"
    return lines


def _file_changes(first: Record, second: Record) -> list[str]:
    """A file that has only moved is no change."""
    ours, theirs = ({k: v for entry in one["data"] for k, v in entry["files"].items()} for one in (first, second))
    lines = [f"file changed: {path}" for path in ours if theirs.get(path, ours[path]) != ours[path]]
    for side, one, other in (("A", ours, theirs), ("B", theirs, ours)):
        contents = set(other.values())
        lines += [f"file only in {side}: {path}" for path in one if path not in other and one[path] not in contents]
    return lines[:_FILES_SHOWN] + [f"and {len(lines) - _FILES_SHOWN} more files"] * (len(lines) > _FILES_SHOWN)


def _source_changes(first: Record, second: Record) -> list[str]:
    lines: list[str] = []
    for part, field, name in (("code", "source", "script"), ("git", "diff", "uncommitted changes")):
        ours, theirs = (((one[part] or {}).get(field) or "").splitlines() for one in (first, second))
        lines += difflib.unified_diff(ours, theirs, f"A's {name}", f"B's {name}", lineterm="", n=1)
    return lines
