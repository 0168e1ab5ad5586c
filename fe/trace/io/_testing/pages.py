"""Draw the record of a test as a document. Nothing here looks at the run itself."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from fe._report.document import (
    Badge,
    Block,
    Cell,
    Code,
    Document,
    Facts,
    Figure,
    Mono,
    Paragraph,
    Section,
    Table,
    printable,
)

Record = Mapping[str, Any]

_MOST_IDS, _MOST_VALUES, _MOST_DRAWN = 200, 40, 30
_CAUSES = {"skipped": "loading raised an error", "removed": "by RemoveIf", "dropped": "at the end of the data"}
_OUTCOMES = {
    "passed": Badge("Passed", "good"),
    "failed": Badge("Failed", "bad"),
    "incomplete": Badge("Incomplete", "warn"),
}


def document_of(record: Record) -> Document:
    """The summary, each case, and what was tested."""
    cases = record["cases"]
    sections = [Section("Summary", _summary(record))]
    if cases:
        parts = [Section(f"Case {n}: {case['description']}", _case(case, record)) for n, case in enumerate(cases, 1)]
        sections.append(Section("Cases", parts))
    sections.append(Section("What was tested", _subject(record)))
    subtitle = f"Test report, {record['time']}"
    return Document(record["title"], sections, subtitle, _badge(record), f"fe {record['fe']}. {subtitle}")


def _badge(record: Record) -> Badge:
    if record["outcome"] == "passed" and record.get("left_out"):
        return Badge("Passed, with samples left out", "warn")
    return _OUTCOMES[record["outcome"]]


def omissions(left_out: Sequence[Record]) -> str:
    """The samples that were not scored, on one line."""
    parts = [
        f"{'an unknown number' if row['samples'] is None else row['samples']} {row['how']}"
        + f" in {row['ds_id']}" * bool(row["ds_id"])
        + f" ({', or '.join(_CAUSES[how] for how in row['how'].split(' or '))})"
        for row in left_out
    ]
    return f"Samples that were not scored: {'; '.join(parts)}."


def finding(case: Record) -> str:
    """What a case found, on one line."""
    bounded = case.get("on_interval", False)
    failed = [f"{_name(group)} ({_result(group, bounded)})" for group in case["subgroups"] if not group["passed"]]
    more = f" and {len(failed) - 3} more" * (len(failed) > 3)
    return _result(case["overall"], bounded) + (f"; fails for {', '.join(failed[:3])}{more}" if failed else "")


def _result(result: Record, bounded: bool) -> str:
    if "values" in result:
        return ", ".join(
            f"{key} = {_value(item['value'], 8)}" + f" ({_interval(item, 8) or 'no interval'})" * bounded
            for key, item in result["values"].items()
        )
    return f"{result['failures']} of {result['samples']} samples fail"


def _summary(record: Record) -> list[Block]:
    cases = record["cases"]
    if record["outcome"] == "incomplete":
        return [Paragraph(f"No case was judged. {record['error']}", "warn")]
    passed = sum(case["passed"] for case in cases)
    rows: list[list[Cell]] = [
        [str(number), case["description"], finding(case), _verdict(case)] for number, case in enumerate(cases, 1)
    ]
    text = f"{passed} of {len(cases)} cases passed, on {record['samples']} samples."
    blocks: list[Block] = [Paragraph(text, _badge(record).tone)]
    if record["error"]:
        blocks.append(Paragraph(record["error"], "bad"))
    if record.get("left_out"):
        blocks.append(Paragraph(omissions(record["left_out"]), "warn"))
    blocks += [Paragraph(model["not_best"], "warn") for model in record["models"] if model.get("not_best")]
    return [*blocks, Table(["Case", "Requirement", "Found", "Result"], rows)]


def _case(case: Record, record: Record) -> list[Block]:
    results = {"All samples": case["overall"]} | {_name(group): group for group in case["subgroups"]}
    facts: list[tuple[str, Cell]] = [("Result", _verdict(case)), ("Criteria", Mono(case["criteria"]))]
    if case["aggregate"]:
        facts.append(
            ("Judged on", "The value and both bounds of its interval" if case.get("on_interval") else "The value")
        )
        return [Facts(facts), *_of_results(results, record)]
    limit = case["fail_threshold"]
    facts.append(("Failures allowed", f"{100 * limit:g}% of the samples" if 0 < limit < 1 else f"{limit:.0f}"))
    rows: list[list[Cell]] = [
        [name, str(r["samples"]), str(r["failures"]), f"{r['failures'] / r['samples']:.2%}", _verdict(r)]
        for name, r in results.items()
    ]
    blocks: list[Block] = [Facts(facts), Table(["Group", "Samples", "Failures", "Share", "Result"], rows, (1, 2, 3))]
    if failing := case["failing"]:
        names = [
            f"{row['ds_id']}: " * bool(row["ds_id"]) + str(row["position"] if row["id"] is None else row["id"])
            for row in failing[:_MOST_IDS]
        ]
        by = f"their {record['data_id']}" if record["data_id"] else "their position in the test, from 0"
        cut = f" These are the first {_MOST_IDS}; test_report.json has all." * (len(failing) > _MOST_IDS)
        blocks += [Paragraph(f"The samples that fail, by {by}.{cut}"), Code(", ".join(names))]
    return blocks


def _of_results(results: Mapping[str, Record], record: Record) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    notes: dict[tuple[str, str], list[str]] = {}
    for name, result in results.items():
        for line, (key, item) in enumerate(result["values"].items()):
            first = line == 0
            cells: list[Cell] = [
                name * first,
                str(result["samples"]) * first,
                Mono(key),
                _value(item["value"])
                + (f" ({' of '.join(map(_value, item['counts']))})" if item.get("counts") else ""),
                _interval(item) + " (exact)" * (item.get("method") == "exact"),
            ]
            rows.append([*cells, _verdict(result) if first else ""])
            if item["note"]:
                notes.setdefault((key, item["note"]), []).append(name)
    level = f"{record['bootstrap']['confidence']:g}% interval"
    yield Table(["Group", "Samples", "Key", "Value", level, "Result"], rows, (1,))
    for (key, note), names in notes.items():
        yield Paragraph(f"{key}{'' if len(names) == len(results) else ', for ' + ', '.join(names)}: {note}")
    if 1 < len(results) <= _MOST_DRAWN:
        for key in results["All samples"]["values"]:
            if svg := _forest(results, key):
                yield Figure(svg, f"{key} in each subgroup, with its interval. Squares mark the groups that fail.")


def _subject(record: Record) -> list[Block]:
    bootstrap = record["bootstrap"]
    unit = f"the values of {bootstrap['cluster']}, each with all its samples" if bootstrap["cluster"] else "the samples"
    method = f"Percentiles of {bootstrap['resamples']} bootstrap resamples of {unit}."
    results = (result for case in record["cases"] for result in (case["overall"], *case["subgroups"]))
    methods = {item.get("method", "bootstrap") for result in results for item in result.get("values", {}).values()}
    if "exact" in methods:
        exact = "Those marked exact are two-sided Clopper-Pearson intervals, which take the samples for independent."
        method = exact + f" The others: {method}" * ("bootstrap" in methods)
    sets = ", ".join(f"{name}: {count}" for name, count in record["data"].items() if name)
    facts = [
        ("Experiment", record["experiment"] or ""),
        ("The training had reached", f"Step {record['step']}, epoch {record['epoch']}" if record["step"] else ""),
        ("Samples", str(record["samples"]) + f" ({sets})" * bool(sets)),
        ("Intervals", method if bootstrap["resamples"] else "None were asked for."),
    ]
    blocks: list[Block] = [Facts([row for row in facts if row[1]])]
    if record["models"]:
        rows: list[list[Cell]] = [
            [model["name"], model.get("weights", "not recorded"), Mono(model["weights_sha256"] or "not built")]
            for model in record["models"]
        ]
        blocks.append(Table(["Model", "Weights", "Their SHA-256"], rows))
    if decisions := record.get("decisions"):
        rows = [[Mono(", ".join(row["keys"])), _positive(row), row["rule"]] for row in decisions]
        blocks.append(Table(["Key", "Positive class", "Decision"], rows))
    if skipped := record.get("skipped"):
        rows = [[row["ds_id"], *(str(row[name]) for name in ("index", "op")), row["file"] or ""] for row in skipped]
        cut = f" These are the first {_MOST_IDS}; test_report.json has all." * (len(rows) > _MOST_IDS)
        blocks.append(Paragraph(f"The samples that were skipped.{cut}"))
        blocks.append(Table(["Data set", "Index", "Raised by", "File"], rows[:_MOST_IDS]))
    return blocks


def _positive(row: Record) -> str:
    if row["positive"] is None:
        return "None is singled out"
    return str(row["positive"]) + f" ({row['positive_name']})" * bool(row["positive_name"])


def _interval(item: Record, most: int = _MOST_VALUES) -> str:
    return " to ".join(_value(end, most, 4) for end in item["interval"] or ())


def _name(group: Record) -> str:
    return f"{group['by']} = {group['name']}"


def _verdict(result: Record) -> Badge:
    return _OUTCOMES["passed" if result["passed"] else "failed"]


def _value(value: Any, most: int = _MOST_VALUES, digits: int = 6) -> str:
    if isinstance(value, list):
        each = max(most // max(len(value), 1), 4)
        return f"[{', '.join(_value(item, each, digits) for item in value[:most])}{', ...' * (len(value) > most)}]"
    if value == "nan":
        return "undefined"
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _forest(results: Mapping[str, Record], key: str) -> str | None:
    """A row for each group, with its value as a point and its interval as a line. None unless `key` is one number."""
    from matplotlib.ticker import MaxNLocator

    spans = {}
    for name, result in results.items():
        item = result["values"][key]
        span = [item["value"], *(item["interval"] or [item["value"]] * 2)]
        if all(isinstance(number, int | float) for number in span):
            spans[name] = span
    if len(spans) < 2:
        return None
    numbers = [number for span in spans.values() for number in span]
    ticks: Sequence[float] = MaxNLocator(6).tick_values(min(numbers), max(numbers)).tolist()
    bottom = 20 * len(spans) + 8

    def x(number: float) -> float:
        return round(230 + 410 * (number - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    def text(left: float, top: float, words: str, anchor: str) -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="#3b4656">{escape(words)}</text>'

    parts = []
    for tick in ticks:
        parts += [
            f'<path d="M{x(tick)} 2V{bottom}" stroke="#e2e7ee"/>',
            text(x(tick), bottom + 14, f"{tick:.6g}", "middle"),
        ]
    for row, (name, (value, low, high)) in enumerate(spans.items()):
        y, passed = 20 * row + 14, results[name]["passed"]
        color = "#1f3a5f" if passed else "#a01c1c"
        parts += [
            text(218, y + 4, _fitted(name), "end"),
            f'<path d="M{x(low)} {y}H{x(high)}" stroke="{color}" stroke-width="2"/>',
            f'<rect x="{x(value) - 4:.1f}" y="{y - 4}" width="8" height="8" rx="{4 * passed}" fill="{color}"/>',
        ]
    size = f'width="680" height="{bottom + 22}" viewBox="0 0 680 {bottom + 22}"'
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="10"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def _fitted(name: str) -> str:
    from rich.cells import cell_len, set_cell_size

    line = " ".join(printable(name).split())
    return line if cell_len(line) <= 34 else set_cell_size(line, 31) + "..."
