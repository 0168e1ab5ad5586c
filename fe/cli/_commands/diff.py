"""`fe diff A B`."""

import argparse
import difflib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.secrets import SEALED, same_hash, tag
from fe._report.document import printable
from fe._report.model_pages import source_text
from fe._report.record import RECORD, Record, final_metrics, folder_of, read_record
from fe._state.settings import digest as short_hash

_FILES_SHOWN, _STAGES_SHOWN = 20, 6
_TIMINGS = ("steps/sec", "epoch_time(sec)", "total_time(sec)")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    for name in "AB":
        parser.add_argument(name.lower(), metavar=name, help="the save_path of a Traceability trace")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if the runs differ")


def run(args: argparse.Namespace) -> int:
    """Print what differs, as A -> B. Times and timings are left out."""
    first, second = (read_record(folder_of(path) / RECORD) for path in (args.a, args.b))
    # Format 1 does not tell how a model was trained or what a test used, which must not count as a difference.
    detailed = all("shows_text" in record for record in (first, second))
    mixed = not detailed and any("shows_text" in record for record in (first, second))
    ours, theirs = _facts(first, detailed, mixed), _facts(second, detailed, mixed)
    if mixed:  # Format 1 lists fewer packages.
        both = ours["Versions"].keys() & theirs["Versions"].keys()
        for facts in (ours, theirs):
            facts["Versions"] = {name: text for name, text in facts["Versions"].items() if name in both}
    sections = {title: _changes(ours[title], theirs[title], title == "Metrics") for title in ours}
    sections["Data"] += _file_changes(first, second)
    sections["Code"] += _source_changes(first, second)
    for title, lines in sections.items():
        if lines:
            print("\n  ".join([title, *map(printable, lines)]))
    if not detailed:
        print("A report is of format 1, so the rates used, frozen weights and the ops of tests were not compared.")
    same = [title.lower() for title, lines in sections.items() if not lines]
    if len(same) == len(sections):
        print("The runs do not differ.")
    elif same:
        print(f"The same in both: {', '.join(same)}.")
    return int(args.exit_code and len(same) < len(sections))


def _facts(record: Record, detailed: bool, mixed: bool) -> dict[str, dict[str, Any]]:
    """What is compared, by section and name."""
    fit, code, git = (record[part] or {} for part in ("fit", "code", "git"))
    home = os.path.dirname(code.get("script") or "")
    files = {
        "script" if path == code["script"] else os.path.relpath(path, home): digest
        for path, digest in code.get("files", {}).items()
    }
    return {
        "Outcome": {
            "name": record["name"],
            **{key: fit.get(key) for key in ("status", "error", "epoch", "step")},
            "resumes": len(record["resumes"]),
            **{
                f"change of {one['what']} at step {resume['step']}": f"from {one['saved']} to {one['current']}"
                for resume in record["resumes"]
                for one in resume.get("changes", ())
            },
            "skipped samples": len(record["skipped"]),
        },
        "Arguments": {
            "command": " ".join([*(code.get("command") or ()), (code.get("command_tag") or "") * detailed]).rstrip(),
            "seed": record["seed"],
            **record["settings"],
            **_arguments(record["parts"]),
            **{f"extra object {name}": text for name, text in record["extra_objects"].items()},
            **{f"card {name}": text for name, text in (record["card"] or {}).items()},
        },
        "Models": _models(record, detailed, mixed),
        "Tests": _tests(record, detailed),
        "Data": _data(record),
        "Code": {
            **{f"{name} hash": digest for name, digest in files.items()},
            **{f"git {key}": git.get(key) for key in ("commit", "branch")},
            "git uncommitted changes": git.get("diff_tag") if detailed else None,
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


def _arguments(parts: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """By class rather than by place, so that inserting an op does not make all later ones differ."""
    found: dict[str, str] = {}
    orders: dict[str, list[str]] = {}
    counts: Counter[str] = Counter()
    for part in parts:
        kind = part["place"].rpartition(" ")[0]
        orders.setdefault(f"{kind}s", []).append(part["name"])
        counts[name := f"{kind} {part['name']}"] += 1
        name += f" #{counts[name]}" * (counts[name] > 1)
        found |= {f"{name}: {key}": text for key, text in part["arguments"].items()}
    return {**{kind: ", ".join(names) for kind, names in orders.items()}, **found}


def _tests(record: Record, detailed: bool) -> dict[str, Any]:
    """The weights, operating points, verdict, ops and data of the last test and evaluation, and of each export."""
    found: dict[str, Any] = {}
    for mode, run in {run["mode"]: run for run in record["evaluations"] if not run.get("outdated")}.items():
        facts = {"status": run["status"], **{f"weights hash of {name}": one for name, one in run["weights"].items()}}
        facts |= _data({"data": run["data"] or record["data"], "leakage": None}, mode)
        if detailed:
            facts |= {f"weights of {name}": one["text"] for name, one in run.get("tested", {}).items()}
            facts |= {f"threshold of {key}": one["threshold"] for key, one in run.get("decisions", {}).items()}
            facts |= {"failed requirements": "; ".join(run.get("failures") or ()), "seed": run.get("seed")}
            facts |= {"batch_size": run.get("settings", {}).get("batch_size"), **_arguments(run.get("parts", ()))}
        found |= {f"{mode}: {key}": value for key, value in facts.items()}
    for export in record.get("exports", ()):
        facts = {f"weights hash of {name}": digest for name, digest in (export["weights"] or {}).items()}
        facts |= {f"threshold of {key}": one["threshold"] for key, one in export.get("decisions", {}).items()}
        found |= {f"export {os.path.basename(export['path'])}: {key}": value for key, value in facts.items()}
    return found


def _training(stages: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Each fact of the stages as its values in turn, so that a longer run differs only where its training does."""
    turns: dict[str, list[tuple[Any, int]]] = {}
    for stage in stages:
        facts = {"frozen": ", ".join(stage["frozen"]) or "nothing"}
        for number, group in enumerate(stage["groups"], 1):
            facts |= {f"{key} of group {number}": group[key] for key in ("rate", "settings")}
        for key, value in facts.items():
            if not (seen := turns.setdefault(key, [])) or seen[-1][0] != value:
                seen.append((value, stage["first_epoch"]))
    found = {}
    for key, seen in turns.items():
        texts = [f"{value}" + f" in epoch {epoch}" * (number > 0) for number, (value, epoch) in enumerate(seen)]
        more = f" … {short_hash(repr(texts))}" if len(texts) > _STAGES_SHOWN else ""
        found[key] = ", then ".join(texts[:_STAGES_SHOWN]) + more
    if stages:  # Layers are compared by their place, as Keras may name them otherwise in another run.
        runs = itertools.groupby(stages, lambda stage: stage["frozen_mark"])
        found["frozen"] += " " + short_hash(repr([(mark, next(some)["first_epoch"]) for mark, some in runs]))
    return found


def _models(record: Record, detailed: bool, mixed: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for model in record["models"]:
        facts = {key: model[key] for key in ("class", "model_fn", "precision", "parameters", "trainable", "input")}
        facts |= {key.replace("_", " "): (model[key] or "")[:16] for key in ("initial_weights", "final_weights")}
        facts["optimizers"] = "; ".join(model["optimizers"])
        if mixed:  # The two formats count these in different ways.
            del facts["trainable"]
        if detailed:
            facts |= {"built from": "; ".join(map(source_text, model["sources"])), **_training(model["stages"])}
        for number, layer in enumerate(model["layers"], 1):
            facts[f"layer {number}"] = f"{layer['class']} {layer['output']} with {layer['parameters']} parameters"
        found |= {f"{model['name']} {key}": value for key, value in facts.items()}
    return found


def _data(record: Record, mode: str | None = None) -> dict[str, Any]:
    found: dict[str, Any] = {"leakage findings": record["leakage"] and len(record["leakage"]["findings"])}
    for entry in (entry for entry in record["data"] if mode in (None, entry["mode"])):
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
        if not _same(*pair):
            texts = [
                "(none)" if one in (None, "") else one if isinstance(one, str) else json.dumps(one) for one in pair
            ]
            lines.append(f"{name}: {' -> '.join(map(_shortened, texts))}")
            if subtract and all(isinstance(one, int | float) for one in pair):
                lines[-1] += f" ({theirs[name] - ours[name]:+.4g})"
    return lines


def _same(one: Any, other: Any) -> bool:
    """What is hidden in one report may be shown in the other."""
    if one == other or not (isinstance(one, str) and isinstance(other, str)):
        return one == other
    if one.startswith(SEALED) or other.startswith(SEALED):
        return same_hash(one, other)
    marks = [found[1] if (found := re.search(r" (#[0-9a-f]{12})$", text)) else None for text in (one, other)]
    return any(marks) and (marks[0] or tag(one)) == (marks[1] or tag(other))


def _shortened(text: str) -> str:
    digest = text.removeprefix(SEALED)
    return digest[:16] if re.fullmatch("[0-9a-f]{64}", digest) else text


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
        sides = [one[part] or {} for one in (first, second)]
        marks = [side.get("diff_tag") or side.get("files", {}).get(side.get("script")) for side in sides]
        if all(marks) and same_hash(*marks):
            continue
        ours, theirs = ((side.get(field) or "").splitlines() for side in sides)
        lines += difflib.unified_diff(ours, theirs, f"A's {name}", f"B's {name}", lineterm="", n=1)
        lines += [f"{name}: only hidden text differs"] * (all(marks) and ours == theirs)
    return lines
