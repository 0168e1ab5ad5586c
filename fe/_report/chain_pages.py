"""What a report's pages show of its test reports and exports."""

from fe._report.chain import (
    Link,
    completed_tests,
    foreign_in,
    has_failed,
    latest_exports,
    links_of,
    tests_like,
    tests_of,
)
from fe._report.document import Badge, Block, Cell, Mono, Table
from fe._report.record import Record


def chain_facts(record: Record) -> list[tuple[str, Cell]]:
    """Rows for the first page about each export."""
    rows: list[tuple[str, Cell]] = []
    for link in latest_exports(record):
        rows.append((f"Export {_name(link)}", _verdict(link, record)))
        rows += [("Its weights", f"{name}: {one['text']}") for name, one in link.get("exported", {}).items()]
        rows += [("Its operating point", one["text"]) for one in link.get("decisions", {}).values()]
    return rows


def chain_section(record: Record) -> list[Block]:
    """The files and their hashes."""
    links, rows = links_of(record), list[list[Cell]]()
    for kind in ("test report", "export"):
        latest = {link["path"]: link for link in links[kind]}
        for link in links[kind]:
            what = kind.capitalize() + ", since replaced" * (link is not latest[link["path"]])
            rows.append([what, Mono(link["path"]), Mono(link["sha256"] or "unreadable")])
    return [Table(["What", "File", "SHA-256"], rows)] if rows else []


def _name(link: Link) -> str:
    return link["path"].replace("\\", "/").rpartition("/")[2]


def _verdict(link: Link, record: Record) -> Badge:
    if tests := tests_of(link["weights"], record):
        if not tests_like(link, tests):
            return Badge("Its operating point was not tested", "bad")
        if has_failed(link, record):
            return Badge("Has the tested weights, which failed a requirement", "bad")
        if foreign_in(tests[-1]):
            return Badge("Has the tested weights, which are not this training's", "warn")
        return Badge("Has the tested weights", "good")
    return (
        Badge("Its weights are not the tested ones", "bad") if completed_tests(record) else Badge("Not tested", "warn")
    )
