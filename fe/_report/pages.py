"""Lay a record out as a document. Nothing is collected here: all that a page shows is in the record."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.files import Location
from fe._report.bom import bill_of_materials
from fe._report.chain_pages import chain_facts, chain_section
from fe._report.curves import draw_curves
from fe._report.diagram import draw_phase
from fe._report.document import (
    Badge,
    Block,
    Cell,
    Code,
    Document,
    Facts,
    Mono,
    Paragraph,
    Section,
    Table,
    to_html,
    to_pdf,
)
from fe._report.graph import spec_text
from fe._report.leakage import finding_text
from fe._report.leakage_pages import all_findings, leakage_badge, leakage_blocks, uncompared_blocks
from fe._report.record import BOM, HTML, PDF, RECORD, Record, encode, latest_runs, write_files

_STATUS: dict[str, Badge] = {
    "completed": Badge("Completed", "good"),
    "stopped": Badge("Stopped early", "good"),
    "interrupted": Badge("Interrupted", "warn"),
    "running": Badge("Unfinished", "warn"),
    "failed": Badge("Failed", "bad"),
}
_ROWS, _CLASSES, _COLUMNS = 50, 20, 6
_LINES = 1000


def write_report(folder: Location, record: Record, pdf: bool = True) -> None:
    """Write the record, its pages and its BOM. The record is kept even if a page cannot be drawn."""
    contents = {RECORD: encode(record)}
    digest = hashlib.sha256(contents[RECORD]).hexdigest()
    try:
        document = lay_out(record, digest)
        contents[HTML] = to_html(document).encode()
        contents[BOM] = encode(bill_of_materials(record, digest))
        if pdf:
            contents[PDF] = to_pdf(document)
    except Exception:
        if not (folder / PDF).exists():  # A whole report does not give way to a part of one.
            write_files(folder, contents)
        raise
    write_files(folder, contents)


def lay_out(record: Record, digest: str) -> Document:
    """The report of a record whose file has the SHA-256 `digest`."""
    runs = latest_runs(record)
    status = next((run["status"] for run in runs if _STATUS[run["status"]].tone != "good"), runs[0]["status"])
    sections = {
        "Outcome": _outcome(record),
        "Model card": _card(record["card"]),
        "Results": _results(record),
        "Test reports and exports": chain_section(record),
        "Data": _data(record),
        "Graph": [block for phase in record["phases"] for block in _phase(phase)],
        "Models": _models(record),
        "Arguments": _arguments(record),
        "Code": _code(record),
        "Environment": _environment(record),
    }
    return Document(
        record["name"] or "Traceability report",
        [Section(title, blocks) for title, blocks in sections.items() if blocks],
        f"{'Traceability report of a' if record['name'] else 'A'} run that started on {_time(runs[0]['started'])}",
        _STATUS[status],
        f"SHA-256 of {RECORD}: {digest}",
    )


def _outcome(record: Record) -> list[Block]:
    fit, blocks = record["fit"], list[Block]()
    rows: list[tuple[str, Cell]] = [("Training", "None is recorded here.")]
    if fit:
        rows = [("Training", _progress(fit, record["settings"]))]
        blocks += _trouble("The training", fit)
    for run in record.get("earlier_ends", ()):
        rows.append(("Before a resume", _progress(run, {})))
        blocks += _trouble(f"Before a resume, at step {run['step']:,}, the training", run)
    for run in record["evaluations"]:
        blocks += _trouble(f"The {run['mode']} run of {_time(run['started'])}", run)
    findings = all_findings(record)
    rows += chain_facts(record)
    rows.append(("Data leakage", leakage_badge(record)))
    rows.append(
        ("Seed", "None, so the run cannot be repeated exactly" if record["seed"] is None else str(record["seed"]))
    )
    for resume in record["resumes"]:
        rows.append(
            ("Resumed", f"after step {resume['step']:,}, in epoch {resume['epoch']}, on {_time(resume['time'])}")
        )
        if changes := resume.get("changes"):
            cells: list[list[Cell]] = [[one["what"], Mono(one["saved"]), Mono(one["current"])] for one in changes]
            blocks.append(Paragraph(f"The resume after step {resume['step']:,} accepted these changes.", "warn"))
            blocks.append(Table(["What", "Until then", "From then on"], cells))
    if record["skipped"]:
        rows.append(("Skipped samples", Badge(f"{len(record['skipped']):,}", "warn")))
    blocks += [Paragraph(finding_text(finding), "bad") for finding in findings] + uncompared_blocks(record)
    return [Facts(rows), *blocks, *(Paragraph(problem, "warn") for problem in record["problems"])]


def _progress(fit: Mapping[str, Any], settings: Mapping[str, str]) -> str:
    if fit["status"] == "running":
        return "It had not ended when this was written: it is still going, or its process was killed."
    minutes, seconds = divmod(round(fit["seconds"]), 60)
    took = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds} s"
    epochs, steps = (f" of {int(settings[name]):,}" if name in settings else "" for name in ("epochs", "steps"))
    where = f"epoch {fit['epoch']}{epochs}, step {fit['step']:,}{steps}"
    if "eval_every" in settings:
        where = f"step {fit['step']:,}{steps}, in pass {fit['pass']}{epochs} over the data"
    where += " (max_time was up)" * fit.get("timed_out", False)
    return f"{_STATUS[fit['status']].text} at {where}, on {_time(fit['ended'])}, after {took.removeprefix('0 min ')}"


def _trouble(what: str, run: Mapping[str, Any]) -> list[Block]:
    if not run["error"]:
        return []
    verb = "failed" if run["status"] == "failed" else "was interrupted"
    return [Paragraph(f"{what} {verb}. {run['error']}", _STATUS[run["status"]].tone)]


def _card(card: Mapping[str, str] | None) -> list[Block]:
    rows = [(name.replace("_", " ").capitalize(), text or Badge("Not stated")) for name, text in (card or {}).items()]
    return [Facts(rows)] if rows else []


def _results(record: Record) -> list[Block]:
    history, blocks = record["history"], list[Block]()
    last = {mode: {key: pairs[-1][1] for key, pairs in keys.items()} for mode, keys in history.items()}
    if keys := sorted({key for values in last.values() for key in values} - {"epoch"}):
        rows = [[Mono(key), *(_value(values.get(key, "")) for values in last.values())] for key in keys]
        blocks.append(Table(["Last logged in training", *last], rows, range(1, len(last) + 1)))
    if curves := draw_curves(list(history.items()), "By training step."):
        blocks.append(curves)
    blocks += [_evaluation(run, record) for run in record["evaluations"]]
    for mode, logged in history.items():
        if tables := _by_epoch(logged):
            every = record["settings"].get("eval_every")
            unit = f"epoch of {int(every):,} steps" if every else "epoch"
            blocks.append(Section(f"{mode.capitalize()} results by {unit}", tables))
    for name, summaries in record["graphs"].items():
        lines = [(f"{one['name']} ({mode})", logged) for one in summaries for mode, logged in one["history"].items()]
        if curves := draw_curves(lines):
            blocks.append(Section(name, [curves]))
    return blocks


def _by_epoch(logged: Mapping[str, Sequence[Any]]) -> list[Block]:
    epochs = logged.get("epoch", ())
    columns = {
        key: {step: value for step, value in pairs if not isinstance(value, list)} for key, pairs in logged.items()
    }
    ends = {step for step, _ in epochs}  # What is also logged between them belongs to one batch, not to the epoch.
    keys = [key for key, steps in sorted(columns.items()) if key != "epoch" and len(steps) > 1 and steps.keys() <= ends]
    every = -(-len(epochs) // _ROWS) or 1
    shown = [pair for number, pair in enumerate(epochs, 1) if number % every == 0 or number == len(epochs)]
    blocks: list[Block] = []
    for some in (keys[start : start + _COLUMNS] for start in range(0, len(keys), _COLUMNS)):
        rows = [[str(epoch), f"{step:,}", *(_value(columns[k].get(step, "")) for k in some)] for step, epoch in shown]
        blocks.append(Table(["Epoch", "Step", *some], rows, range(len(some) + 2)))
    return blocks + [Paragraph(f"One epoch in {every} is shown. {RECORD} has all.")] * (bool(blocks) and every > 1)


def _evaluation(run: Mapping[str, Any], record: Record) -> Section:
    final = {model["name"]: model["final_weights"] for model in record["models"]}
    rows: list[tuple[str, Cell]] = [("Outcome", _STATUS[run["status"]])]
    rows += [(key, _value(value)) for key, value in sorted(run["metrics"].items())]
    blocks: list[Block] = [Paragraph("The training went on after this.", "warn")] * run.get("outdated", False)
    for name, digest in run["weights"].items():
        rows.append((f"Weights of {name}", Mono(digest or "none yet")))
        if record["fit"] and digest != final.get(name):
            blocks.append(Paragraph(f"These weights of {name} are not those with which the training ended.", "plain"))
    if record["code"] and run["code"] != record["code"]["files"]:
        blocks.append(Paragraph("The code was not the same as in the rest of this report.", "warn"))
    if run["data"]:
        blocks += [Paragraph("The data was not the same as in the rest of this report.", "warn"), _sizes(run["data"])]
    blocks += leakage_blocks(run["leakage"]) if run["leakage"] else []
    return Section(f"{run['mode'].capitalize()} run of {_time(run['started'])}", [Facts(rows), *blocks])


def _data(record: Record) -> list[Block]:
    if not record["data"]:
        return []
    blocks: list[Block] = [_sizes(record["data"]), Section("Leakage check", leakage_blocks(record["leakage"]))]
    if len({entry["mode"] for entry in record["data"]}) > 1 and not any(entry["groups"] for entry in record["data"]):
        blocks.append(Paragraph("No groups, such as patients, were compared, as no key was named for that."))
    for entry in record["data"]:
        about: list[Block] = [Paragraph(entry["note"], "warn")] if entry["note"] else []
        if entry["keys"]:
            rows: list[list[Cell]] = [
                [Mono(key), Mono(spec_text(one) + " (files)" * one["paths"]), _balance(one["classes"])]
                for key, one in entry["keys"].items()
            ]
            about.append(Table(["Key", "Type", "Class balance"], rows))
        facts = [("Split", split) for split in entry["splits"]]
        facts += [("Keys compared", ", ".join(entry["compared"]))] * bool(entry["compared"])
        facts += [("Groups compared", ", ".join(entry["groups"]))] * bool(entry["groups"])
        facts += [("Files", f"{len(entry['files']):,}, each with its hash in {RECORD}")] * bool(entry["files"])
        blocks.append(Section(f"Data set: {entry['label']}", about + [Facts(facts)] * bool(facts)))
    if skipped := record["skipped"]:
        names = ("mode", "epoch", "index", "file", "op", "error")
        table = Table([name.capitalize() for name in names], [[str(s[n]) for n in names] for s in skipped[:_ROWS]])
        more = [Paragraph(f"{RECORD} lists all {len(skipped):,}.")] * (len(skipped) > _ROWS)
        blocks.append(Section("Skipped samples", [table, *more]))
    return blocks


def _sizes(entries: Sequence[Mapping[str, Any]]) -> Table:
    rows = [
        [
            one["label"],
            one["class"],
            f"{one['size']:,}" if one["size"] else "unknown",
            Mono(one["fingerprint"] or "none"),
        ]
        for one in entries
    ]
    return Table(["Data set", "Class", "Samples", "Content fingerprint"], rows, [2])


def _balance(classes: Mapping[str, int] | None) -> str:
    if not classes:
        return ""
    total, counts = sum(classes.values()), classes.values()
    if len(classes) > _CLASSES:
        return f"{len(classes):,} classes, of {min(counts):,} to {max(counts):,} samples each"
    return ",  ".join(f"{name}:\u00a0{count:,}\u00a0({count / total:.1%})" for name, count in classes.items())


def _phase(phase: Mapping[str, Any]) -> list[Block]:
    notes = [Paragraph(f"Some shapes are missing, as no batch got through. {phase['error']}", "warn")]
    title = phase["label"][0].upper() + phase["label"][1:]
    return [Section(title, [*notes * bool(phase["error"]), draw_phase(phase)])]


def _models(record: Record) -> list[Block]:
    blocks: list[Block] = []
    for model in record["models"]:
        facts: list[tuple[str, Cell]] = [
            ("Made by", Mono(model["model_fn"])),
            ("Parameters", f"{model['parameters']:,}, of which {model['trainable']:,} are trainable"),
            ("Precision", model["precision"]),
            ("Input", Mono(model["input"] or "not seen")),
            *(("Optimizer", Mono(text)) for text in model["optimizers"] or ["none"]),
            ("Shortcuts", ", ".join(name for name, taken in model.get("shortcuts", {}).items() if taken) or "none"),
            ("Initial weights", Mono(model["initial_weights"] or "not recorded")),
            ("Final weights", Mono(model["final_weights"] or "not recorded")),
        ]
        rows = [
            [Mono(layer["name"]), layer["class"], Mono(layer["output"] or "not seen"), f"{layer['parameters']:,}"]
            for layer in model["layers"]
        ]
        about: list[Block] = [
            Facts(facts),
            *[Table(["Layer", "Class", "Output", "Parameters"], rows, [3])] * bool(rows),
        ]
        about += [Paragraph(f"A dummy input gave no shapes. {model['error']}", "warn")] * bool(model["error"])
        blocks.append(Section(f"{model['name']} ({model['class']})", about))
    return blocks + [Section("Saved weights", [_hashes(record["saved"])])] * bool(record["saved"])


def _arguments(record: Record) -> list[Block]:
    blocks: list[Block] = [_described(record["settings"])] * bool(record["settings"])
    kinds: dict[str, list[list[Cell]]] = {}
    for part in record["parts"]:
        kind, _, number = part["place"].rpartition(" ")
        arguments = Mono(", ".join(map("=".join, part["arguments"].items())))
        kinds.setdefault(f"{kind.capitalize()}s", []).append([number, part["name"], arguments, part["made_at"] or ""])
    blocks += [Section(kind, [Table(["Place", "Class", "Arguments", "Line"], rows)]) for kind, rows in kinds.items()]
    return blocks + [Section("Extra objects", [_described(record["extra_objects"])])] * bool(record["extra_objects"])


def _code(record: Record) -> list[Block]:
    code, git = record["code"] or {"script": None}, record["git"]
    facts: list[tuple[str, Cell]] = [("Script", "None: the run was started from a notebook or a prompt.")]
    blocks: list[Block] = []
    if code["script"]:
        facts = [("Command", Mono(shlex.join(["python", *code["command"]]))), ("Started in", Mono(code["directory"]))]
        blocks = [_hashes(code["files"]), *[Section("Script", _listing(code["source"] or ""))] * bool(code["source"])]
    if not git:
        return [Facts([*facts, ("Git", "The code is not in a repository, or git could not read it.")]), *blocks]
    facts += [(f"Git {name}", Mono(git[name] or "none")) for name in ("commit", "branch", "remote")]
    changed = len(git["changed"])
    facts.append(
        ("Uncommitted", Badge(f"{changed:,} changed or untracked", "warn") if changed else Badge("Nothing", "good"))
    )
    changes = [*_listing("\n".join(git["changed"])), *_listing(git["diff"])]
    return [Facts(facts), *blocks, *[Section("Uncommitted changes", changes)] * bool(changes)]


def _environment(record: Record) -> list[Block]:
    machine = {**record["machine"], "gpus": "; ".join(record["machine"].get("gpus", ())) or "none"}
    names = {"gpus": "GPUs", "memory_gib": "Memory in GiB"}
    blocks: list[Block] = [Facts([(names.get(key, key.capitalize()), str(value)) for key, value in machine.items()])]
    packages = ", ".join(f"{name}\u00a0{version}" for name, version in record["packages"].items())
    return (blocks if record["machine"] else []) + [Section("Packages", [Code(packages)])] * bool(packages)


def _listing(text: str) -> list[Block]:
    lines = text.splitlines()
    more = [Paragraph(f"{RECORD} has the other {len(lines) - _LINES:,} lines.")] * (len(lines) > _LINES)
    return [Code("\n".join(lines[:_LINES])), *more] if lines else []


def _hashes(files: Mapping[str, str]) -> Table:
    return Table(["File", "SHA-256"], [[Mono(path), Mono(digest)] for path, digest in files.items()])


def _described(texts: Mapping[str, str]) -> Facts:
    return Facts([(name, Mono(text)) for name, text in texts.items()])


def _value(value: Any) -> Cell:
    return Mono(_number(value)) if isinstance(value, list) else _number(value)


def _number(value: Any) -> str:
    if isinstance(value, dict):
        return f"{_number(value['value'])} ({_number(value['min'])} to {_number(value['max'])})"
    if isinstance(value, list):
        return "[" + ("\n" if value and isinstance(value[0], list) else ", ").join(map(_number, value)) + "]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _time(text: str) -> str:
    return text.replace("T", " at ").replace("+00:00", " UTC")
