"""Lay a record out as a document. Nothing is collected here: all that a page shows is in the record."""

import hashlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.files import Location
from fe._core.secrets import MASK, SEALED, same_code
from fe._report.bom import bill_of_materials
from fe._report.chain import foreign_in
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
from fe._report.model_pages import layer_section, model_section, start_text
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
        "Layers": [block for model in record["models"] for block in layer_section(model)],
    }
    has_failed = _STATUS[status].tone == "good" and any(run.get("failures") for run in _tests(record)[-1:])
    return Document(
        record["name"] or "Traceability report",
        [Section(title, blocks) for title, blocks in sections.items() if blocks],
        f"{'Traceability report of a' if record['name'] else 'A'} run that started on {_time(runs[0]['started'])}",
        Badge("Requirement failed", "bad") if has_failed else _STATUS[status],
        f"SHA-256 of {RECORD}: {digest}",
    )


def _outcome(record: Record) -> list[Block]:
    fit, blocks = record["fit"], list[Block]()
    rows: list[tuple[str, Cell]] = [("Training", "None is recorded here.")]
    if fit:
        rows = [("Training", _progress(fit, record["settings"], bool(record["resumes"])))]
        blocks += _trouble("The training", fit)
    test_rows, test_notes = _test_outcome(record)
    blocks += test_notes
    for number, run in enumerate(record.get("earlier_ends", ())):
        if run["status"] == "running":
            rows.append(("Before a resume", "No end was recorded, as when the process is killed."))
            continue
        by_steps = {"eval_every": ""} if "eval_every" in record["settings"] and "pass" in run else {}
        rows.append(("Before a resume", _progress(run, by_steps, number > 0)))
        blocks += _trouble(f"Before a resume, at step {run['step']:,}, the training", run)
    for run in record["evaluations"]:
        blocks += _trouble(f"The {run['mode']} run of {_time(run['started'])}", run)
    findings = all_findings(record)
    seed = "None, so the run cannot be repeated exactly" if record["seed"] is None else str(record["seed"])
    seeds = [one["saved"] for resume in record["resumes"] for one in resume.get("changes", ()) if one["what"] == "seed"]
    rows.append(("Seed", ", and after a resume ".join([*seeds, seed])))
    for resume in record["resumes"]:
        rows.append(
            ("Resumed", f"after step {resume['step']:,}, in epoch {resume['epoch']}, on {_time(resume['time'])}")
        )
        if changes := resume.get("changes"):
            cells: list[list[Cell]] = [
                [_with_names(one["what"], record), Mono(one["saved"]), Mono(one["current"])] for one in changes
            ]
            blocks.append(Paragraph(f"The resume after step {resume['step']:,} accepted these changes.", "warn"))
            blocks.append(Table(["What", "Until then", "From then on"], cells))
    starts = {model["name"]: start for model in record["models"] if fit and (start := start_text(model))}
    rows += [("Started from", f"{name}: {start}") for name, start in starts.items()]
    rows += [("Data leakage", leakage_badge(record)), *test_rows, *chain_facts(record)]
    if record["skipped"]:
        rows.append(("Skipped samples", Badge(f"{len(record['skipped']):,}", "warn")))
    blocks += [Paragraph(finding_text(finding), "bad") for finding in findings] + uncompared_blocks(record)
    return [Facts(rows), *blocks, *(Paragraph(problem, "warn") for problem in record["problems"])]


def _with_names(what: str, record: Record) -> str:
    """A checkpoint knows models by their number."""
    names = {f"model {number}": model["name"] for number, model in enumerate(record["models"], 1)}
    title, colon, rest = what.partition(":")
    return names.get(title, title) + colon + rest


def _tests(record: Record) -> list[dict[str, Any]]:
    """The tests that no training has followed."""
    return [run for run in record["evaluations"] if run["mode"] == "test" and not run.get("outdated")]


def _test_outcome(record: Record) -> tuple[list[tuple[str, Cell]], list[Block]]:
    """What the first page says of the last test, and of earlier ones that failed."""
    if not (tests := _tests(record)):
        return [("Test", "None is recorded for the weights of this training.")] * bool(record["fit"]), []
    last = tests[-1]
    when = f"{_STATUS[last['status']].text}, started on {_time(last['started'])}"
    facts, notes = _test_facts(last)
    for run in tests[:-1]:
        notes += [Paragraph(f"The test of {_time(run['started'])} failed a requirement.", "warn")] * bool(
            run.get("failures")
        )
    return [("Test", when + f". It is the last of {len(tests)}." * (len(tests) > 1)), *facts], notes


def _test_facts(run: Mapping[str, Any]) -> tuple[list[tuple[str, Cell]], list[Block]]:
    tested, failures = run.get("tested", {}), run.get("failures")
    verb = "tested" if run["mode"] == "test" else "evaluated"
    rows: list[tuple[str, Cell]] = [(f"Weights {verb}", f"{name}: {one['text']}") for name, one in tested.items()]
    rows += [("Operating point", one["text"]) for one in run.get("decisions", {}).values()]
    if "failures" in run:
        verdict = Badge("Failed", "bad") if failures else Badge("All met", "good")
        if run.get("omissions") and not failures:
            verdict = Badge("All met, with samples left out", "warn")
        rows.append(("Requirements", "None were given" if failures is None else verdict))
    notes: list[Block] = [Paragraph(one["not_best"], "warn") for one in tested.values() if one["not_best"]]
    notes += [Paragraph(line, "warn") for line in run.get("omissions", ())]
    for name in foreign_in(run):
        text = f"The weights {verb} of {name} are none that this training ended with or saved"
        notes.append(
            Paragraph(f"{text}, so what this report says of training and leakage may not hold for them.", "warn")
        )
    return rows, notes + [Paragraph(f"Requirement not met. {line}", "bad") for line in failures or ()]


def _progress(fit: Mapping[str, Any], settings: Mapping[str, str], resumed: bool) -> str:
    if fit["status"] == "running":
        return "It had not ended when this was written: it is still going, or its process was killed."
    minutes, seconds = divmod(round(fit["seconds"]), 60)
    took = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds} s"
    epochs, steps = (f" of {int(settings[name]):,}" if name in settings else "" for name in ("epochs", "steps"))
    where = f"epoch {fit['epoch']}{epochs}, step {fit['step']:,}{steps}"
    if "eval_every" in settings:
        where = f"step {fit['step']:,}{steps}, in pass {fit['pass']}{epochs} over the data"
    where += " (max_time was up)" * fit.get("timed_out", False)
    took = f"{took.removeprefix('0 min ')} after it {'was resumed' if resumed else 'started'}"
    return f"{_STATUS[fit['status']].text} at {where}, on {_time(fit['ended'])}, {took}"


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
    for model in record["models"]:
        if "eval" in history and any(known["averaged"] for known in model.get("known_weights", ())):
            note = f"While EMA was active, eval results are of the moving average of {model['name']}'s weights."
            blocks.append(Paragraph(note))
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
    rows: list[tuple[str, Cell]] = [("Status", _STATUS[run["status"]].text)]
    rows += [(key, _value(value)) for key, value in sorted(run["metrics"].items())]
    blocks: list[Block] = [Paragraph("The training went on after this.", "warn")] * run.get("outdated", False)
    facts, notes = _test_facts(run)
    rows, blocks = rows + facts, blocks + notes
    for name, digest in run["weights"].items():
        rows.append((f"Weights hash of {name}", Mono(digest or "none yet")))
        if record["fit"] and digest != final.get(name):
            blocks.append(Paragraph(f"These weights of {name} are not those with which the training ended.", "plain"))
    if record["code"] and not same_code(run["code"].values(), record["code"]["files"].values()):
        blocks.append(Paragraph("The code was not the same as in the rest of this report.", "warn"))
    if run["data"]:
        blocks += [Paragraph("The data was not the same as in the rest of this report.", "warn"), _sizes(run["data"])]
    blocks += leakage_blocks(run["leakage"]) if run["leakage"] else []
    blocks += _parts_of(run, record) + [block for phase in run.get("phases", ()) for block in _phase(phase)]
    return Section(f"{run['mode'].capitalize()} run of {_time(run['started'])}", [Facts(rows), *blocks])


def _parts_of(run: Mapping[str, Any], record: Record) -> list[Block]:
    """The ops and traces of a test or an evaluation, as they were in it."""
    before = {(part["place"], part["name"]): part["arguments"] for part in record["parts"]}
    parts, blocks = run.get("parts", ()), list[Block]()
    ops = [part for part in parts if not part["place"].startswith("trace")]
    if changed := [p["place"] for p in ops if before.get((p["place"], p["name"])) != p["arguments"]]:
        blocks.append(Paragraph(f"These were not as they are listed under Arguments: {', '.join(changed)}.", "warn"))
    rows: list[list[Cell]] = [[part["place"], part["name"], _arguments_of(part)] for part in parts]
    return blocks + [Table(["Used in this run", "Class", "Arguments"], rows)] * bool(rows)


def _arguments_of(part: Mapping[str, Any]) -> Mono:
    return Mono(", ".join(map("=".join, part["arguments"].items())))


def _data(record: Record) -> list[Block]:
    if not record["data"]:
        return []
    blocks: list[Block] = [_sizes(record["data"]), Section("Leakage check", leakage_blocks(record["leakage"]))]
    if len({entry["mode"] for entry in record["data"]}) > 1 and not any(entry["groups"] for entry in record["data"]):
        blocks.append(Paragraph("No groups, such as patients, were compared, as no key was named for that."))
    for run in (run for run in record.get("earlier_ends", ()) if run.get("data")):
        blocks.append(Section("Other data before a resume", [_sizes(run["data"]), *leakage_blocks(run["leakage"])]))
    if record["fit"] and any(map(start_text, record["models"])):
        blocks.append(Paragraph("The data that a model was trained on before this run was not compared."))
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
    blocks: list[Block] = [
        model_section(model, record["history"].get("train", {}).get(f"{model['name']}_lr", ()))
        for model in record["models"]
    ]
    note = Paragraph("These are hashes of files. Those above are of the weights' values, so they differ.")
    return blocks + [Section("Saved weights", [note, _hashes(record["saved"])])] * bool(record["saved"])


def _arguments(record: Record) -> list[Block]:
    # Without a batch_size, a Batch op or the data decides it, and the graph shows that.
    settings = {name: text for name, text in record["settings"].items() if (name, text) != ("batch_size", "None")}
    blocks: list[Block] = [_described(settings)] * bool(settings)
    if record["fit"] and blocks:
        start = "was last resumed" if record["resumes"] else "started"
        blocks.insert(0, Paragraph(f"As they were when the training {start}. Each test lists its own under Results."))
    kinds: dict[str, list[list[Cell]]] = {}
    for part in record["parts"]:
        kind, _, number = part["place"].rpartition(" ")
        arguments = _arguments_of(part)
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
    if record.get("shows_text") is False:
        note = (
            f"Here and in arguments and errors, {MASK} stands for text that the run itself does not use, which may be "
            f"secret. A tag such as #0123456789ab changes with that text, and a hash that begins with {SEALED} is "
            "made from the SHA-256 so that guessing the text is slow."
        )
        blocks.insert(0, Paragraph(note))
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
