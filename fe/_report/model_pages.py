"""The sections of a report that tell of its models."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fe._report.document import Block, Cell, Facts, Mono, Paragraph, Section, Table
from fe._report.record import RECORD

_STAGES, _NAMES = 30, 12


def model_section(model: Mapping[str, Any], rates: Sequence[Any]) -> Section:
    """What a model was made from, how it was trained, and its weights. `rates` are the logged steps and rates."""
    stages = model.get("stages") or ()
    facts: list[tuple[str, Cell]] = [("Made by", Mono(model["model_fn"]))]
    facts += [("Built from", Mono(source_text(source))) for source in model.get("sources", ())]
    facts += [
        ("Parameters", _parameters(model)),
        ("Precision", model["precision"]),
        ("Input", Mono(model["input"] or "not seen")),
        *((name, Mono(text)) for name, text in _optimizers(model)),
        ("Shortcuts", ", ".join(name for name, taken in model.get("shortcuts", {}).items() if taken) or "none"),
        ("Initial weights", Mono(model["initial_weights"] or "not recorded")),
    ]
    facts += [("Loaded from", Mono(model["loaded_from"]))] if model.get("loaded_from") else []
    which = f" ({model['final_text']})" if model.get("final_text") else ""
    facts.append(("Weights at the end", Mono((model["final_weights"] or "not recorded") + which)))
    for known in (known for known in model.get("known_weights", ()) if known["best_by"]):
        about = f"epoch {known['epoch']}{', EMA' * known['averaged']}"
        facts.append((f"Best by {known['best_by']}", Mono(f"{known['sha256']} ({about})")))
    return Section(
        f"{model['name']} ({model['class']})", [Facts(facts), *_stages(stages), *_within_epochs(model, rates)]
    )


def start_text(model: Mapping[str, Any]) -> str | None:
    """The weights that a model was given to start from, if it had been trained before."""
    return model.get("start") or model.get("loaded_from") or ", ".join(one["name"] for one in model.get("sources", ()))


def layer_section(model: Mapping[str, Any]) -> list[Block]:
    """The table of a model's layers, if it has any."""
    rows: list[list[Cell]] = [
        [Mono(layer["name"]), layer["class"], Mono(layer["output"] or "not seen"), f"{layer['parameters']:,}"]
        for layer in model["layers"]
    ]
    blocks: list[Block] = [Table(["Layer", "Class", "Output", "Parameters"], rows, [3])] * bool(rows)
    blocks += [Paragraph(f"A dummy input gave no shapes. {model['error']}", "warn")] * bool(model["error"])
    return [Section(f"Layers of {model['name']}", blocks)] * bool(blocks)


def source_text(source: Mapping[str, Any]) -> str:
    """A pretrained model's name and revision."""
    cached = source["cached"]
    if source["revision"] or not cached:
        return f"{source['name']}, revision {source['revision'] or 'not known'}"
    which = "the only one" if len(cached) == 1 else "it is not known which of these"
    return f"{source['name']}, revision {' or '.join(cached)} ({which} in the Hugging Face cache)"


def _parameters(model: Mapping[str, Any]) -> str:
    counts = sorted({stage["trainable"] for stage in model.get("stages") or ()})
    if not counts:  # Nothing was trained, or the record is of format 1, which does not tell what was frozen.
        return f"{model['parameters']:,}"
    if len(counts) > 1:
        return f"{model['parameters']:,}. From {counts[0]:,} to {counts[-1]:,} were trainable, as listed below"
    return f"{model['parameters']:,}, of which {counts[0]:,} were trainable"


def _optimizers(model: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The settings that each group was trained with. A schedule may change some, so the first and last are given."""
    if not model.get("stages"):
        return [("Optimizer, as given", text) for text in model["optimizers"] or ["none"]]
    found: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for stage in model["stages"]:
        for number, group in enumerate(stage["groups"], 1):
            title = "Optimizer" + f", group {number}" * (len(stage["groups"]) > 1)
            text = f"{stage['optimizer']}({group['settings']})"
            found.setdefault((title, stage["optimizer"]), []).append((stage["last_step"], text))
    rows = []
    for (title, _), seen in found.items():
        is_steady = len({text for _, text in seen}) == 1
        rows += [(title, seen[0][1])] if is_steady else [(f"{title}, at step {n:,}", t) for n, t in (seen[0], seen[-1])]
    return rows or [("Optimizer", "none")]


def _stages(stages: Sequence[Mapping[str, Any]]) -> list[Block]:
    every = -(-len(stages) // _STAGES) or 1
    rows: list[list[Cell]] = []
    for number, stage in enumerate(stages):
        before = stages[number - 1]
        if number % every and stage is not stages[-1] and all(stage[k] == before[k] for k in ("frozen", "optimizer")):
            continue
        groups, names = stage["groups"], stage["frozen"]
        rates = [
            f"group {at} ({group['parameters']:,} trainable): " * (len(groups) > 1) + str(group["rate"])
            for at, group in enumerate(groups, 1)
        ]
        frozen = ", ".join(names[:_NAMES]) + f" and {len(names) - _NAMES} more" * (len(names) > _NAMES)
        spans = (_span(stage[f"first_{unit}"], stage[f"last_{unit}"]) for unit in ("epoch", "step"))
        rate = "\n".join([f"{stage['optimizer']}", *rates]) if groups else "no optimizer"
        rows.append([*spans, rate, f"{stage['trainable']:,}", Mono(frozen or "nothing")])
    table = Table(["Epochs", "Steps", "Learning rate at each epoch's end", "Trainable", "Frozen"], rows, [3])
    return [table] * bool(rows) + [Paragraph(f"Some epochs are left out. {RECORD} has all.")] * (
        len(rows) < len(stages)
    )


def _within_epochs(model: Mapping[str, Any], rates: Sequence[Any]) -> list[Block]:
    """The rate at an epoch's end says little of a schedule by steps: one epoch that decays to 0 has only that."""
    stages, logged = model.get("stages") or (), [rate for _, rate in rates if isinstance(rate, int | float)]
    ends = [group["rate"] for stage in stages for group in stage["groups"] if isinstance(group["rate"], float)]
    if not ends or all(any(math.isclose(rate, end, rel_tol=1e-5) for end in ends) for rate in set(logged)):
        return []
    low, high = min(logged), max(logged)
    text = f"The rate also changed within epochs. At the logged steps it lay between {low:.4g} and {high:.4g}"
    if any(len(stage["groups"]) > 1 for stage in stages):
        given = ", ".join(re.findall(r"\blr=([^,;)]+)", model["optimizers"][0]))
        text += f", in the group that started highest. Before the first step, the groups had rates of {given}"
    return [Paragraph(f"{text}.")]


def _span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}-{last:,}"
