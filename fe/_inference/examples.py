"""What the Pipeline's own data says about the data to predict: the shapes of its inputs, and its class names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fe._core.modes import Phase
from fe._data.entry import DataEntry
from fe._inference.recipe import DATA_MODES
from fe.dataset._composed import Grouped
from fe.dataset._lineage import class_labels_of
from fe.dataset._reading import Readings, readings_of
from fe.dataset._samples import to_sample
from fe.op.numpyop._draws import seeding
from fe.pipeline import Pipeline

Sample = dict[str, Any]
Schema = dict[str, dict[str, Any]]
"""For each key, the `shape` of a sample, with None for a size that varies, and its `dtype`, which is "str" for text."""

EXAMPLES = 6


def examples_of(pipeline: Pipeline, phase: Phase) -> list[Sample]:
    """A few samples, spread over the data that is most like what will be predicted. Empty if there is none."""
    for source in _sources(pipeline, phase):
        if source.sequential:
            items = source.first_items(1 if source.in_batches else EXAMPLES, pipeline.runtime.seed)
            samples = [row for item in items for row in (rows_of(item) if source.in_batches else [item])]
        else:
            samples, dataset = [], source.dataset
            with seeding() as reseed:
                for index in np.unique(np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int)).tolist():
                    reseed(index)
                    with suppress(Exception):  # Training names such a sample, or skips it.
                        samples.append(to_sample(dataset[index][0] if isinstance(dataset, Grouped) else dataset[index]))
        if samples:
            return samples[:EXAMPLES]
    return []


def rows_of(batch: Mapping[str, Any]) -> list[Sample]:
    """The samples of a batch."""
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def schema_of(samples: Sequence[Sample]) -> Schema:
    """The shape and dtype of each key that all the samples have."""
    keys = [key for key in samples[0] if all(key in sample for sample in samples)] if samples else []
    schema = {}
    for key in keys:
        arrays = [_as_array(sample[key]) for sample in samples]
        sizes = zip(*(array.shape for array in arrays), strict=False)
        dtype = "str" if arrays[0].dtype.kind in "UST" else arrays[0].dtype.name
        schema[key] = {"shape": [axis[0] if len(set(axis)) == 1 else None for axis in sizes], "dtype": dtype}
    return schema


def class_names_of(pipeline: Pipeline, phase: Phase) -> list[str] | None:
    """The class folders of the data in the order of their labels, if those count from 0."""
    for source in reversed(list(_sources(pipeline, phase))):
        if labels := class_labels_of(source.dataset):
            with suppress(TypeError, ValueError):
                return parse_class_names(labels)
    return None


def training_readings(pipeline: Pipeline, phase: Phase, wanted: Callable[[str], bool]) -> Readings:
    """How the `wanted` columns were read: in the training data, or failing that in the other data."""
    return readings_of((source.dataset for source in _sources(pipeline, phase, DATA_MODES[::-1])), wanted)


def parse_class_names(names: Any) -> list[str]:
    """Names in order, from a list of them or a dict from name to label. Names that share a label are joined by `+`."""
    if isinstance(names, Mapping):
        count = len(set(names.values()))
        if set(names.values()) != set(range(count)):
            raise ValueError(f"class_names must map each name to a label from 0 to {count - 1}, but got {names!r}.")
        return ["+".join(str(name) for name in names if names[name] == label) for label in range(count)]
    listed = [] if isinstance(names, str) else [str(name) for name in names]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"class_names takes a distinct name for each class, as in ['cat', 'dog'], but got {names!r}.")
    return listed


def _sources(pipeline: Pipeline, phase: Phase, modes: Sequence[str] = DATA_MODES) -> Iterator[DataEntry]:
    """The data sets of the phase's ds_id, and then the others."""
    found = [pair for mode in modes for pair in pipeline.runtime.sources(mode, phase.epoch).items()]
    return (source for _, source in sorted(found, key=lambda pair: pair[0] != phase.ds_id))


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(str(value) if hasattr(value, "__fspath__") else value)
    except ValueError:  # It is ragged.
        return np.empty(len(value), object)
