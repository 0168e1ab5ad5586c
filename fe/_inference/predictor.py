"""Take data through a recipe, batch by batch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError, check_count, did_you_mean
from fe._core.keys import Keys, parse_keys, unique
from fe._core.nest import get_batch_size
from fe._core.seeds import derive
from fe._data.entry import DataEntry
from fe._data.loader import Loader
from fe._data.manager import WorkerManager
from fe._data.opening import Request
from fe._inference.chance import refuse_chance
from fe._inference.examples import Sample, Schema, class_names_of, examples_of, schema_of, training_readings
from fe._inference.images import image_readers, taking_files, taking_pixels
from fe._inference.inputs import FILE, Opened, open_data
from fe._inference.recipe import Recipe
from fe._inference.results import Predictions, join, stacked
from fe._inference.rows import Rows
from fe._inference.tables import Expected
from fe._inference.volumes import Case, geometry_keys, names_of, volume_readers
from fe._plan.node import reads
from fe._plan.pipeline import PipelinePlan
from fe.backend._dispatch import to_number
from fe.backend._framework import Framework
from fe.dataset._composed import filters_in
from fe.dataset._lineage import take_columns
from fe.dataset._reading import Readings
from fe.dataset._samples import to_sample
from fe.network import Network
from fe.op.numpyop._draws import seeding
from fe.op.numpyop.volume import ReadVolume
from fe.op.tensorop.meta.control import build_one
from fe.pipeline import Pipeline

_REMOVED = (
    "Samples may be removed on their way to the Network, so the results would not line up with the data. "
    "Give the RemoveIf mode='!infer', or filter the data first."
)


@dataclass
class Predictor:
    """Predicts with a recipe, whether that comes from an Estimator or from a bundle.

    Attributes:
        recipe: The ops.
        network: The Network that holds its TensorOps.
        schema: Gives the shapes and dtypes of the training data.
        class_names: The name of each class, if known.
        num_process: The number of worker processes. None measures whether they pay.
        eager: On TensorFlow, run without `tf.function`.
        readings: How the training data's columns were read.
        pads: Pad a batch to its longest sample, as bundles of format 1 do. Otherwise no sample is padded.
        vetted: Its random ops are meant to run, as those of a bundle are.
    """

    recipe: Recipe
    network: Network
    schema: Callable[[], Schema]
    class_names: list[str] | None
    num_process: int | None = None
    eager: bool = False
    readings: Readings = field(default_factory=dict)
    pads: bool = False
    vetted: bool = False

    @classmethod
    def of(cls, pipeline: Pipeline, network: Network, epoch: int, ds_id: str | None) -> "Predictor":
        """The predictor of a Pipeline and a Network."""
        recipe = Recipe.of(pipeline, network, epoch, ds_id)
        schema = functools.cache(lambda: schema_of(examples_of(pipeline, recipe.phase)))
        taken = set(reads(recipe.all_nodes()))
        readings = training_readings(
            pipeline, recipe.phase, taken.__contains__ if recipe.batch.op.collate_fn is None else recipe.takes()
        )
        names = class_names_of(pipeline, recipe.phase)
        return cls(recipe, network, schema, names, pipeline.num_process, readings=readings)

    def predict(
        self, data: Any, keys: Keys = None, keep: Keys = (), batch_size: int | None = None, stream: bool = False
    ) -> Any:
        """See `Estimator.predict`."""
        wanted, kept = parse_keys(keys, "keys"), parse_keys(keep, "keep")
        usual = 1 if volume_readers(self.recipe) else self.recipe.batch_size
        size = usual if batch_size is None else check_count("batch_size", batch_size)
        opened = self.open(data, wanted, kept, size)
        first = next(opened.parts, None)
        if first is None:
            raise DataError("The data is empty, so there is nothing to predict.")
        sample = samples_at(first, [0])[0]
        recipe = self.fit(sample, wanted, opened.from_files)
        if not self.vetted:
            refuse_chance(recipe.all_nodes())
        kept = unique([FILE, *kept] if opened.from_files else kept)
        for key in kept:
            if key not in sample:
                raise DataError(f"keep names {key!r}, but the data has {list(sample)}.{did_you_mean(key, sample)}")
            if key in recipe.keys:
                raise GraphError(f"keep names {key!r}, which is also predicted. Leave it out of `keys`, or rename it.")
        opened.parts = itertools.chain([first], opened.parts)
        results = self._results(recipe, opened, kept, size, strict=bool(wanted))
        return results if stream else join(list(results))

    def open(self, data: Any, keys: Sequence[str], keep: Sequence[str], batch_size: int) -> Opened:
        """`data` as data sets."""
        roots, of_models = self.recipe.roots(keys), self.recipe.roots()
        if len(roots) != 1 or roots[0] in keys:  # The fault is in `keys`, which `fit` explains.
            roots = of_models
        takes = self.recipe.takes(keys)
        readings = {key: reading for key, reading in self.readings.items() if takes(key)}
        expected = Expected(
            roots, list(image_readers(self.recipe)), self.schema, readings, takes, list(volume_readers(self.recipe))
        )
        return open_data(data, expected, keep, batch_size)

    def fit(self, sample: Sample, keys: Sequence[str], from_files: str | None = None) -> Recipe:
        """The recipe that computes `keys` from samples like this one."""
        recipe = taking_pixels(self.recipe, sample)
        if from_files:
            recipe = taking_files(recipe, from_files, self.schema().get(from_files))
        return recipe.fitted(list(sample), keys, lambda partial: self.batch(partial, [sample]))

    def batch(self, recipe: Recipe, samples: Sequence[Sample]) -> dict[str, Any]:
        """The batch that the Pipeline's part of `recipe` makes of `samples`."""
        with _loader(recipe, list(samples), len(samples), recipe.seed, None) as loader:
            return next(iter(loader))

    def build(self) -> Framework:
        """Build the Network's ops, and return their framework."""
        return self.network.runtime.framework()

    def stepper(self, recipe: Recipe) -> Callable[[Mapping[str, Any]], dict[str, np.ndarray]]:
        """The function from a batch to the arrays of the recipe's keys."""
        network, plan = self.network, recipe.network_plan()
        framework, own = self.build(), {id(op) for op in network.runtime.all_ops()}
        for node in recipe.nodes:
            if id(node.op) not in own:  # It was narrowed.
                build_one(node.op, framework.name, framework.device)
        step_for = network.runtime.stepper(plan, recipe.phase, self.eager)

        def run(batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
            outputs = step_for(batch)(batch)
            return dict(pair for key in recipe.keys for pair in _arrays(key, outputs[key]))

        return run

    def _results(
        self, recipe: Recipe, opened: Opened, keep: Sequence[str], size: int, strict: bool
    ) -> Iterator[Predictions]:
        readers, keys = volume_readers(recipe), recipe.keys
        placed = geometry_keys(recipe) if readers else {}
        recipe = replace(recipe, keys=tuple(unique([*keys, *itertools.chain(*placed.values())])))
        step, manager = self.stepper(recipe), WorkerManager(None)
        manager.size = self.num_process
        written = opened.as_written
        runner = Rows(lambda batch: self._run(step, batch, recipe, dataset), strict)
        alone = bool(readers) or (recipe.batch.op.pad_value is not None and not self.pads)
        try:
            for number, dataset in enumerate(opened.parts):
                if recipe.op_plan(size).filters or filters_in(dataset):
                    raise DataError(_REMOVED)
                seed = derive(recipe.seed, number) if number else recipe.seed
                names = _case_names(dataset, readers, opened.from_files)
                workers = manager if len(dataset) > size and self.num_process != 0 else None
                with closing(_loader(recipe, dataset, 1 if alone else size, seed, workers)) as loader:
                    batches = iter(loader)
                    for start in range(0, len(dataset), size):
                        rows = range(start, min(start + size, len(dataset)))
                        taken = list(itertools.islice(batches, len(rows) if alone else 1))
                        if not taken or (
                            not recipe.batch.op.collate_fn and sum(map(get_batch_size, taken)) < len(rows)
                        ):
                            raise DataError(_REMOVED)
                        outputs = runner.unpadded(taken, bool(readers)) if alone else runner.of(taken[0], len(rows))
                        cases = [
                            Case(name, {key: [outputs[one][row] for one in found] for key, found in placed.items()})
                            for row, name in enumerate(names[start : rows.stop])
                        ]
                        outputs = {key: value for key, value in outputs.items() if key not in recipe.keys[len(keys) :]}
                        copies = _kept(dataset, rows, [key for key in keep if key not in written])
                        copies = {
                            key: written[key][start : rows.stop] if key in written else copies[key] for key in keep
                        }
                        yield Predictions({**copies, **outputs}, self.class_names, keep, cases)
        finally:
            manager.release()

    def _run(self, step: Callable[[Any], Any], batch: Mapping[str, Any], recipe: Recipe, dataset: Any) -> Any:
        try:
            return step(batch)
        except Exception as error:
            ours, theirs = self.schema(), schema_of(samples_at(dataset, [0]))
            for key in recipe.inputs:
                if key in ours and ours[key] != theirs[key]:
                    found = [f"{spec[key]['dtype']}{spec[key]['shape']}" for spec in (ours, theirs)]
                    error.add_note(f"A sample's {key!r} was {found[0]} in training, and is {found[1]} here.")
            raise


def samples_at(dataset: Any, indices: Sequence[int]) -> list[Sample]:
    """Some samples of a data set, read without disturbing the global generators."""
    samples = []
    with seeding() as reseed:
        for index in indices:
            reseed(index)
            samples.append(to_sample(dataset[index]))
    return samples


def _loader(recipe: Recipe, dataset: Any, size: int, seed: int, manager: WorkerManager | None) -> Loader:
    keys = recipe.network_plan().batch_keys() if recipe.keys else None
    plan = PipelinePlan(DataEntry(dataset, "data"), recipe.op_plan(size))
    return Loader(plan, recipe.phase, Request(seed, keys=keys), manager)


def _arrays(key: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """A value as named arrays. The parts of a dict or of a list of tensors get keys such as `out.logits`."""
    if isinstance(value, Mapping) or (isinstance(value, list | tuple) and all(hasattr(v, "shape") for v in value)):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(f"{key}.{name}", item)
    elif value is not None:
        yield key, to_number(value)


def _case_names(dataset: Any, readers: Mapping[str, ReadVolume], from_files: str | None) -> list[str]:
    """A name for the volume of each sample. Empty if the samples have no volumes."""
    if not readers:
        return []
    key, op = next(iter(readers.items()))
    paths = _kept(dataset, range(len(dataset)), [FILE if from_files else key])
    return paths[FILE].tolist() if from_files else names_of(paths[key], op.parent_path)


def _kept(dataset: Any, rows: range, keep: Sequence[str]) -> dict[str, np.ndarray]:
    if not keep:
        return {}
    columns = take_columns(dataset, np.asarray(rows), keep)
    if columns is None:
        samples = samples_at(dataset, rows)
        columns = {key: [sample[key] for sample in samples] for key in keep}
    return {key: stacked(columns[key]) for key in keep}
