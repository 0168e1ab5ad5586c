"""What a report's pages show of the leakage check."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from fe._report.chain import foreign_now
from fe._report.document import Badge, Block, Code, Paragraph
from fe._report.leakage import finding_text
from fe._report.record import Record


def all_findings(record: Record) -> list[dict[str, Any]]:
    """Those of each start of the training, and of each later run on other data."""
    findings = [finding for check in _checks(record) if check for finding in check["findings"]]
    return list({finding_text(finding): finding for finding in findings}.values())


def leakage_badge(record: Record) -> Badge:
    """Green only if all the data of the training and of every later run was compared."""
    checks = _checks(record)
    if all_findings(record):
        return Badge("Found", "bad")
    if _uncompared_runs(record) or foreign_now(record) or not all(check and not check["unchecked"] for check in checks):
        return Badge(
            "Not fully checked" if any(check and check["compared"] for check in checks) else "Not checked", "warn"
        )
    is_compared = any(check and check["compared"] for check in checks)
    return Badge("None found", "good") if is_compared else Badge("Only one mode has data")


def leakage_blocks(leakage: Mapping[str, Any] | None) -> list[Block]:
    """The findings of one check, and how far each two data sets were compared."""
    if not leakage:
        return [Paragraph("The check could not be made.", "warn")]
    blocks: list[Block] = []
    for finding in leakage["findings"]:
        blocks.append(Paragraph(finding_text(finding), "bad"))
        blocks += [Code("\n".join(finding["examples"]))] * (len(finding["examples"]) > 3)
    leaking = [finding["between"] for finding in leakage["findings"]]
    for pair in (pair for pair in leakage["compared"] if pair not in leaking):
        sought = "identical samples" + " and altered copies of images" * (pair in leakage.get("images", ()))
        blocks.append(
            Paragraph(f"No overlap was found between {' and '.join(pair)}, in a search for {sought}.", "good")
        )
    for pair, reason in zip_longest(leakage["unchecked"], leakage.get("reasons", ())):
        reason = reason or "samples were not read, or their keys differ"
        blocks.append(Paragraph(f"Not checked in full between {' and '.join(pair)}: {reason}.", "warn"))
    return blocks or [Paragraph("Only one mode has data, so there is nothing to compare.")]


def uncompared_blocks(record: Record) -> list[Block]:
    """A warning if a later run had data that was never compared with the training's."""
    text = "A later run had new data but not that of the training, so the two were not checked for leakage."
    return [Paragraph(text, "warn")] if _uncompared_runs(record) else []


def _checks(record: Record) -> list[Mapping[str, Any] | None]:
    runs = [*record.get("earlier_ends", ()), *record["evaluations"]]
    return [record["leakage"], *(run["leakage"] for run in runs if run.get("leakage"))]


def _uncompared_runs(record: Record) -> bool:
    """Whether some start of the training and some test or evaluation never had their data side by side."""

    def contents(entries: Any, *modes: str) -> set[str | None]:
        return {entry["fingerprint"] for entry in entries if entry["mode"] in modes}

    starts = [record["data"], *(run["data"] for run in record.get("earlier_ends", ()) if run.get("data"))]
    later = [(run["data"], run["mode"]) for run in record["evaluations"] if run["data"]]
    return any(
        not (
            contents(start, "train") <= contents(data, "train")
            or contents(data, mode) <= contents(start, "eval", "test")
        )
        for start in starts
        for data, mode in [*later, (record["data"], "eval"), (record["data"], "test")]
    )
