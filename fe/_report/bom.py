"""A record as a CycloneDX machine-learning bill of materials."""

import re
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from fe._report.chain import completed_tests, foreign_in, latest_exports, links_of, tests_of
from fe._report.record import RECORD, Record, latest_runs

Component = dict[str, Any]


def bill_of_materials(record: Record, digest: str) -> dict[str, Any]:
    """The BOM of a record whose file has the SHA-256 `digest`."""
    runs, links = latest_runs(record), links_of(record)
    data = [_data(entry) for entry in record["data"]]
    tested = [entry for run in record["evaluations"] for entry in run["data"] or ()]
    data = list({one["bom-ref"]: one for one in [*data, *map(_data, tested)]}.values())
    code = [_file("code", *pair) for pair in (record["code"]["files"] if record["code"] else {}).items()]
    packages = [_package(*pair) for pair in record["packages"].items()]
    models = _models(record, data[: len(record["data"])])
    made = {(kind, link["path"]): link["sha256"] for kind, some in links.items() for link in some}
    files = [_file(kind, path, found) for (kind, path), found in made.items()]
    components = [*models.values(), *data, *code, *files, *packages]
    sources = [one["bom-ref"] for one in (*data[: len(record["data"])], *code, *packages)]
    needs = {"run": [one["bom-ref"] for one in components]}
    needs |= {one["bom-ref"]: sources for weights, one in models.items() if weights not in _foreign(record)}
    for link in latest_exports(record):
        needs[f"export:{link['path']}"] = sorted({models[one]["bom-ref"] for one in link["weights"].values() if one})
    name = record["name"] or "run"
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.UUID(digest[:32], version=4).urn,
        "version": 1,
        "metadata": {
            "timestamp": runs[-1]["ended"] or runs[-1]["started"],
            "tools": {"components": [{"type": "framework", "name": "fe"}]},
            "component": _component("application", "run", name, None, {f"{RECORD}:sha256": digest}),
        },
        "components": components,
        "dependencies": [{"ref": ref, "dependsOn": list(dict.fromkeys(refs))} for ref, refs in needs.items()],
    }


def _models(record: Record, data: list[Component]) -> dict[str, Component]:
    """A component for each set of weights that was tested, exported or ended the training, by its hash."""
    described = {model["name"]: model for model in record["models"]}
    states = [one["weights"] for one in (*completed_tests(record), *latest_exports(record))]
    states.append({name: model["final_weights"] for name, model in described.items()})
    card, found = record["card"] or {}, dict[str, Component]()
    notes = {"useCases": card.get("intended_use"), "technicalLimitations": card.get("limitations")}
    for name, digest in (pair for state in states for pair in state.items()):
        if not digest or digest in found:
            continue
        model, tests = described.get(name, {}), tests_of({name: digest}, record)
        facts = {"weights_sha256": digest, "parameters": model.get("parameters"), "tested": str(bool(tests)).lower()}
        if judged := [run["failures"] for run in tests if run.get("failures") is not None]:
            facts["requirements"] = "failed" if any(judged) else "met"
        found[digest] = _component("machine-learning-model", f"model:{digest}", name, None, facts)
        scores = [_metric(*pair) for pair in tests[-1]["metrics"].items()] if tests else []
        found[digest]["modelCard"] = {
            "modelParameters": {
                **({"modelArchitecture": model["class"]} if model else {}),
                "datasets": [{"ref": one["bom-ref"]} for one in data if digest not in _foreign(record)],
            },
            "quantitativeAnalysis": {"performanceMetrics": [score for score in scores if score]},
            "considerations": {key: [text] for key, text in notes.items() if text},
        }
    return found


def _foreign(record: Record) -> set[str]:
    """The tested weights that are not known to be made from the record's data and code."""
    return {run["weights"][name] for run in completed_tests(record) for name in foreign_in(run)}


def _metric(name: str, value: Any) -> dict[str, Any] | None:
    number = value["value"] if isinstance(value, dict) and "value" in value else value
    return {"type": name, "value": str(number), "slice": "test"} if isinstance(number, int | float) else None


def _data(entry: Mapping[str, Any]) -> Component:
    facts = {
        "mode": entry["mode"],
        "samples": entry["size"],
        "read": entry["read"],
        "fingerprint": entry["fingerprint"],
    }
    component = _component("data", f"data:{entry['label']}:{entry['fingerprint']}", entry["label"], None, facts)
    return {**component, "data": [{"type": "dataset", "name": entry["label"]}]}


def _file(kind: str, path: str, digest: str | None) -> Component:
    is_sha256 = re.fullmatch("[0-9a-f]{64}", digest or "")  # That of a script with hidden text is a slow hash.
    facts = {"kind": kind, "hash": None if is_sha256 else digest}
    return _component("file", f"{kind}:{path}", path, digest if is_sha256 else None, facts)


def _package(name: str, version: str) -> Component:
    component = {"type": "library", "bom-ref": f"package:{name}", "name": name, "version": str(version)}
    if name.lower() not in ("python", "fe-estimator"):  # Neither is the package of that name on PyPI.
        component["purl"] = f"pkg:pypi/{quote(name.lower().replace('_', '-'))}@{quote(str(version))}"
    return component


def _component(kind: str, ref: str, name: str, digest: str | None, facts: Mapping[str, Any]) -> Component:
    return {
        "type": kind,
        "bom-ref": ref,
        "name": name,
        **({"hashes": [{"alg": "SHA-256", "content": digest}]} if digest else {}),
        "properties": [{"name": f"fe:{key}", "value": str(value)} for key, value in facts.items() if value is not None],
    }
