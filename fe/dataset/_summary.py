"""What `summary()` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fe.dataset._columns import factorize

_MAX_CLASSES = 1000
_CLASSES_SHOWN = 12


@dataclass(frozen=True)
class KeySummary:
    """The values of one key.

    Attributes:
        shape: The shape of one sample's value. None stands for a size, or a whole shape, that varies.
        dtype: The name of the NumPy dtype, or of the Python type.
        class_counts: How many samples have each value, if the values look like class labels.
    """

    shape: tuple[int | None, ...] | None
    dtype: str
    class_counts: dict[Any, int] | None = None


@dataclass(frozen=True, repr=False)
class DatasetSummary:
    """A data set's size, keys, class balance and split history. Print it to read it.

    Attributes:
        num_instances: The number of samples.
        keys: The shape, dtype and class counts of each key.
        splits: One dict for each `split` that the data set came through, oldest first.
        class_names: The label of each class, for a data set that has names for them.
        num_inspected: How many samples `keys` describes, if reading them all would have been slow.
    """

    num_instances: int
    keys: dict[str, KeySummary]
    splits: list[dict[str, Any]] = field(default_factory=list)
    class_names: dict[str, Any] | None = None
    num_inspected: int | None = None

    def __repr__(self) -> str:
        lines = [f"{self.num_instances} samples"]
        if self.num_inspected:
            lines[0] += f" ({self.num_inspected} inspected)"
        width = max(map(len, self.keys), default=0)
        for key, about in self.keys.items():
            shape = "of varying rank" if about.shape is None else about.shape
            lines.append(f"  {key:<{width}}  {about.dtype} {shape}")
            if about.class_counts:
                lines[-1] += f", {len(about.class_counts)} classes: {_listed(about.class_counts)}"
        if self.class_names:
            lines.append(f"  class names: {_listed(self.class_names)}")
        return "\n".join(lines + [f"  {describe_split(split)}" for split in self.splits])


def _listed(items: Mapping[Any, Any]) -> str:
    shown = [f"{name!r}: {value}" for name, value in list(items.items())[:_CLASSES_SHOWN]]
    return "{" + ", ".join(shown + ["..."] * (len(items) > _CLASSES_SHOWN)) + "}"


def describe_split(split: Mapping[str, Any]) -> str:
    arguments = list(map(str, split["fractions"]))
    arguments += [f"{name}={split[name]!r}" for name in ("seed", "stratify", "group") if split[name] is not None]
    if "folds" in split:
        side, call = (
            "training" if split["part"] is None else "held-out",
            ", ".join([str(split["folds"]), *arguments[1:]]),
        )
        return (
            f"the {side} part of fold {split['fold'] + 1} of folds({call}): {split['size']} of {split['parent_size']}"
        )
    part = "what was left by" if split["part"] is None else f"part {split['part'] + 1} of"
    return f"{part} split({', '.join(arguments)}): {split['size']} of {split['parent_size']}"


def summarize(values: np.ndarray | Sequence[Any]) -> KeySummary:
    """Describe the values of one key, given as a stacked array or as a list."""
    if isinstance(values, np.ndarray):
        return KeySummary(values.shape[1:], values.dtype.name, _class_counts(values))
    kinds = set(map(type, values))
    dtypes = {kind.__name__ for kind in kinds if not issubclass(kind, np.ndarray)}
    dtypes |= {value.dtype.name for value in values if isinstance(value, np.ndarray)}
    shapes = {(len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ()) for value in values}
    shape = None
    if len(set(map(len, shapes))) == 1:
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
    return KeySummary(shape, " or ".join(sorted(dtypes)), _class_counts(values) if kinds == {str} else None)


def _class_counts(values: np.ndarray | Sequence[Any]) -> dict[Any, int] | None:
    """Counts of single whole numbers or strings, unless nearly every sample has its own."""
    if isinstance(values, np.ndarray):
        if values.size != len(values) or values.dtype.kind not in "biuf":
            return None
        if values.dtype.kind == "f" and (values != values.round()).any():
            return None
    distinct, codes = factorize(values)
    if len(distinct) > _MAX_CLASSES or len(distinct) == len(values):
        return None
    return dict(sorted(zip(distinct, np.bincount(codes).tolist(), strict=True)))
