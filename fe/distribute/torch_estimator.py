"""A scikit-learn-like front on the Estimator, for torch models and tables."""

import atexit
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fe._core.errors import check_choice, check_count, did_you_mean
from fe._core.files import Location, PathLike, as_text
from fe._core.imports import require
from fe._core.keys import to_list
from fe._core.modes import Phase, selects
from fe._core.nest import map_leaves
from fe._core.part import check_part
from fe._core.seeds import fresh_seed
from fe._engine.order import keys_read
from fe._engine.workers.joins import to_arrays
from fe.distribute._local_ray import import_ray, local_ray
from fe.distribute._ray import Ray
from fe.distribute._tables import handover, saved
from fe.distribute._tables.columns import Column, Layout, Selection
from fe.distribute._tables.opening import Opener, Table
from fe.distribute._tables.shards import TableShards
from fe.distribute._tables.statistics import Statistics, take_statistics
from fe.estimator import Estimator
from fe.pipeline import Pipeline
from fe.schedule.schedule import OneOrMany, Scheduled, all_values
from fe.summary import Summary
from fe.trace import Trace

if TYPE_CHECKING:
    from fe.distribute.pytorch._table_ops import TableNetwork
    from fe.distribute.pytorch._table_schedules import Schedules

__all__ = ["TorchEstimator"]

_FOR_RAY = ("use_gpu", "address", "storage_path", "resources_per_worker")
_EXTRAS = ("config", "traces", "verbose", "metrics_name", "metrics_config", "use_ccl", *_FOR_RAY)


class TorchEstimator:
    """Trains a torch model on the columns of a table, in this process or on Ray's workers.

    Args:
        num_workers: How many processes share each batch. One, with none of Ray's options, is this process.
        model: A Module, which is trained in place, or `f(config)`, which may return several.
        optimizer: An optimizer, whose settings are kept, or `f(models, config)`, where a single model comes bare.
        loss: A loss, its class, or `f(config)`. It is called with the model's output and the label.
        lr_scheduler_creator: `f(optimizers, config)`, which returns a torch scheduler or several.
        scheduler_step_freq: Step them after each "batch" or "epoch". With None or "manual", never.
        feature_columns: The names or positions of the columns that the model gets: as one tensor each if its
            `forward` takes that many, and else side by side in one. By default, all but the label.
        feature_shapes: The shape of one row's value: a list with one for each column, or one for all. With None, a
            number is (1,) and an array keeps its shape. 0 is a number.
        feature_types: Likewise, torch or NumPy types. By default, float32.
        label_column: The label's name or position.
        label_shape: As for a feature.
        label_type: As for a feature.
        batch_size: The rows in a batch, over all workers. By default, 32.
        num_epochs: How many epochs each `fit` trains. By default, 1.
        shuffle: Whether to shuffle the training rows, anew in each epoch.
        num_processes_for_data_loader: Each worker's loader processes, for data sets that compute their samples.
        **extra_config: `config`, a dict for the functions above, to which `batch_size` and `shuffle` are added;
            `traces`; `verbose`, as for `Estimator.fit` but 0 by default; `metrics_name`, which are torchmetrics'
            classes, and `metrics_config`, their arguments by name; `use_ccl=False`; and `use_gpu`, `address`,
            `storage_path` and `resources_per_worker`, as for `Ray`.

    Attributes:
        config: What the functions are given.
        traces: The traces of every run.
        summary: The history of the latest `fit` or `evaluate`.
    """

    def __init__(
        self,
        num_workers: int = 1,
        model: Any = None,
        optimizer: Any = None,
        loss: Any = None,
        lr_scheduler_creator: Callable[..., Any] | None = None,
        scheduler_step_freq: str | None = "batch",
        feature_columns: Any = None,
        feature_shapes: Any = None,
        feature_types: Any = None,
        label_column: str | int | None = None,
        label_shape: Any = None,
        label_type: Any = None,
        batch_size: int | None = None,
        num_epochs: int | None = None,
        shuffle: bool = True,
        num_processes_for_data_loader: int = 0,
        **extra_config: Any,
    ) -> None:
        require("torch", "torch", "TorchEstimator")
        from fe.distribute.pytorch._table_metrics import make_metrics
        from fe.distribute.pytorch._table_models import Blueprint
        from fe.distribute.pytorch._table_ops import make_losses

        for name in sorted(extra_config.keys() - _EXTRAS):
            raise TypeError(
                f"TorchEstimator has no option {name!r}.{did_you_mean(name, _EXTRAS)} Besides its named arguments it "
                f"takes {', '.join(_EXTRAS)}. Settings of your own go in config={{{name!r}: ...}}."
            )
        if not (lr_scheduler_creator is None or callable(lr_scheduler_creator)):
            raise TypeError(
                f"lr_scheduler_creator is a function of (optimizers, config), not {lr_scheduler_creator!r}."
            )
        if extra_config.get("use_ccl"):
            raise ValueError("Workers on CPUs use gloo, and cannot use oneCCL. Pass use_ccl=False.")
        self.num_workers = check_count("num_workers", num_workers)
        self.batch_size = check_count("batch_size", 32 if batch_size is None else batch_size)
        self.num_epochs = check_count("num_epochs", 1 if num_epochs is None else num_epochs)
        self.shuffle = check_choice("shuffle", shuffle, (True, False))
        self.config = {**_dict("config", extra_config.get("config")), "batch_size": self.batch_size, "shuffle": shuffle}
        self.traces = _traces(extra_config.get("traces"))
        self.summary: Summary | None = None
        self._verbose = check_choice("verbose", extra_config.get("verbose", 0), (0, 1, 2))
        self._num_process = check_count("num_processes_for_data_loader", num_processes_for_data_loader, minimum=0)
        self._frequency = check_choice("scheduler_step_freq", scheduler_step_freq, ("batch", "epoch", "manual", None))
        self._scheduler_creator = lr_scheduler_creator
        self._selection = Selection(
            feature_columns, feature_shapes, feature_types, label_column, label_shape, label_type
        )
        options = {name: extra_config[name] for name in _FOR_RAY if extra_config.get(name) not in (None, False)}
        self._strategy = Ray(num_workers, **options) if options or num_workers > 1 else None
        self._blueprint = Blueprint(model, optimizer, self.config)
        self._losses = [] if loss is None else make_losses(loss, self.config, len(self._blueprint.models))
        settings = _dict("metrics_config", extra_config.get("metrics_config"))
        self._metrics = make_metrics(extra_config.get("metrics_name"), settings, len(self._blueprint.models))
        self._ray = ExitStack()
        self._seed, self._epochs_done = fresh_seed(), 0
        self._schedules: Any = None
        self._layout: Layout | None = None

    def fit(
        self,
        train_ds: Any,
        evaluate_ds: Any = None,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
        *,
        traces: OneOrMany[Trace] = None,
    ) -> list[Any]:
        """Train for `num_epochs` more epochs, and return a dict of statistics for each.

        Args:
            train_ds: A Ray Dataset, a pandas or Arrow table, paths of Parquet files, or an fe data set.
            evaluate_ds: Likewise, to evaluate on after each epoch.
            num_steps: The most training batches in an epoch.
            profile: Add timings to the statistics.
            reduce_results: If False, each epoch's entry is a list with a dict for each worker.
            max_retries: How often to start again, from the last checkpoint, after one of Ray's workers has died.
            info: A dict that traces find as `self.system.info`.
            traces: Traces for this call, after those of the estimator.
        """
        call = _Call(num_steps, profile, reduce_results, max_retries, info, traces)
        return self._run({"train": ("train_ds", train_ds), "eval": ("evaluate_ds", evaluate_ds)}, call)

    def fit_on_spark(
        self,
        train_df: Any,
        evaluate_df: Any = None,
        fs_directory: PathLike | None = None,
        compression: str | None = None,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
        *,
        traces: OneOrMany[Trace] = None,
    ) -> list[Any]:
        """Like `fit`, for Spark DataFrames. Spark writes them as Parquet, which the workers stream.

        Args:
            train_df: A Spark SQL DataFrame, or a pandas-on-Spark one.
            evaluate_df: Likewise, to evaluate on after each epoch.
            fs_directory: A folder or URI that Spark and the workers can reach. What is written there is removed
                afterwards. A local Spark can do without.
            compression: "snappy" (the default), "zstd", "gzip", "lz4", "lz4_raw" or "none".
        """
        call = _Call(num_steps, profile, reduce_results, max_retries, info, traces, fs_directory, compression)
        return self._run(_frames(train=("train_df", train_df), eval=("evaluate_df", evaluate_df)), call)

    def evaluate(
        self,
        evaluate_ds: Any,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
        *,
        traces: OneOrMany[Trace] = None,
    ) -> Any:
        """Go over the data once, and return `val_loss`, `num_samples` and the traces' metrics. See `fit`."""
        call = _Call(num_steps, profile, reduce_results, max_retries, info, traces)
        return self._run({"eval": ("evaluate_ds", evaluate_ds)}, call)[0]

    def evaluate_on_spark(
        self,
        evaluate_df: Any,
        fs_directory: PathLike | None = None,
        compression: str | None = None,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: Mapping[str, Any] | None = None,
        *,
        traces: OneOrMany[Trace] = None,
    ) -> Any:
        """Like `evaluate`, for a Spark DataFrame. See `fit_on_spark`."""
        call = _Call(num_steps, profile, reduce_results, max_retries, info, traces, fs_directory, compression)
        return self._run(_frames(eval=("evaluate_df", evaluate_df)), call)[0]

    def predict(self, data: Any) -> Any:
        """The model's output for each row, in order, as a NumPy array. With several models, a list of those.

        It runs in this process. `data` is anything that `fit` or `fit_on_spark` takes, and needs no label.
        """
        with ExitStack() as stack:
            choose = functools.partial(self._selection.layout, source="data", labelled=False, like=self._layout)
            opener = dataclasses.replace(self._opener(stack), readers_are_local=lambda: True)
            table = opener.open(data, "data", "test", choose, in_order=True)
            pipeline, network = self._pipeline({"test": table}), self._network(table.layout)
            stack.callback(pipeline.runtime.release)
            phase, outputs = Phase("infer", 1), []
            step_for = network.runtime.stepper(network.runtime.plan(phase, set(network.predictions)), phase, eager=True)
            for batch in stack.enter_context(pipeline("test", output_keys=[c.key for c in table.layout.features])):
                values = step_for(batch)(batch)
                outputs.append(map_leaves(np.array, to_arrays([values[key] for key in network.predictions])))
        joined = _concatenated(outputs)
        return joined if len(joined) > 1 else joined[0]

    def get_model(self) -> Any:
        """The model, with the weights it has now. With several, a list."""
        models = self._blueprint.models
        return list(models) if len(models) > 1 else models[0]

    def save(self, checkpoint: PathLike) -> Location:
        """Write the state of the models, optimizers and schedulers to one file, and return its path."""
        self._blueprint.install()
        columns = self._layout and [column and dataclasses.asdict(column) for column in _named(self._layout)]
        progress = {"epochs": self._epochs_done, "seed": self._seed, "schedulers": self._schedules, "columns": columns}
        return saved.write(checkpoint, self._blueprint.models, progress)

    def restore(self, checkpoint: PathLike) -> None:
        """Go back to what `save` wrote, so that `fit` goes on from there. The estimator may be a new one."""
        self._blueprint.install()
        progress = saved.read_into(checkpoint, self._blueprint.models)
        self._epochs_done, self._seed, self._schedules = progress["epochs"], progress["seed"], progress["schedulers"]
        self._layout = None
        if progress["columns"]:
            label, *features = (Column(**column) for column in progress["columns"])
            if self._selection.describes(layout := Layout(features, label)):
                self._layout = layout

    def shutdown(self) -> None:
        """Stop the Ray that this estimator started, if any. The model stays, and a later call starts another."""
        atexit.unregister(self._ray.close)
        self._ray.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def _run(self, given: Mapping[str, tuple[str, Any]], call: "_Call") -> list[Any]:
        """Fit if `given`, which holds an argument's name and data by mode, has "train". Otherwise evaluate."""
        fits, models, done = "train" in given, self._blueprint.models, self._epochs_done
        self._blueprint.install()
        needs: dict[str, Any] = {"loss": self._losses, "label_column": self._selection.label}
        needs |= {"optimizer": any(model.optimizer for model in models)} if fits else {}
        if missing := [name for name, value in needs.items() if not value]:
            raise ValueError(
                f"{'fit' if fits else 'evaluate'} needs {' and '.join(missing)}. Pass that to TorchEstimator."
            )
        traces, schedules = [*_traces(self.traces), *_traces(call.traces)], self._schedules_trace() if fits else []
        with ExitStack() as stack:
            tables = self._open(given, self._opener(stack, call.directory, call.compression), traces, call)
            layout = next(iter(tables.values())).layout
            strategy = copy.copy(self._strategy)
            estimator = Estimator(
                self._pipeline(tables),
                self._network(layout),
                done + self.num_epochs if fits else max(done, 1),
                traces=[*self._metric_traces(layout), *traces, *schedules, Statistics(_dict("info", call.info))],
                max_train_steps_per_epoch=call.num_steps if fits else None,
                max_eval_steps_per_epoch=None if fits else call.num_steps,
                strategy=strategy,
            )
            if strategy:
                strategy.max_retries = call.max_retries
                self._start_ray()
            if fits:
                self.summary = estimator.fit(initial_epoch=done, verbose=self._verbose)
                self._epochs_done, self._layout = estimator.system.epoch_idx, layout
                self._schedules = schedules[0].saved if schedules else None
            else:
                self.summary = estimator.evaluate(verbose=self._verbose)
        return take_statistics(self.summary, call.profile, call.reduce_results, after=done if fits else 0)

    def _open(
        self, given: Mapping[str, tuple[str, Any]], opener: Opener, traces: Sequence[Scheduled[Trace]], call: "_Call"
    ) -> dict[str, Table]:
        tables: dict[str, Table] = {}
        like = self._layout
        for mode, (name, data) in given.items():
            if data is None and tables:
                continue
            readers = [trace for trace in all_values(traces) if selects(trace.mode, mode)]
            choose = functools.partial(
                self._selection.layout, source=name, labelled=True, wanted=keys_read(readers), like=like
            )
            # Metrics come out the same in any order, so for them alone workers may keep to their own part of the rows.
            sees_order = call.num_steps or any(
                trace.inputs and trace.__fe_spec__().placement != "merged" for trace in readers
            )
            in_order = mode == "train" or bool(sees_order)
            tables[mode] = opener.open(data, name, mode, choose, in_order)
            like = tables[mode].layout
        return tables

    def _opener(self, stack: ExitStack, directory: PathLike | None = None, compression: str | None = None) -> Opener:
        shared = directory or (as_text(place) if self._strategy and (place := self._strategy.storage_path) else None)
        return Opener(stack, self._start_ray, shared, handover.check_compression(compression), self._workers_are_local)

    def _workers_are_local(self) -> bool:
        if self._strategy:
            self._start_ray()
        return not self._strategy or handover.ray_is_local()

    def _start_ray(self) -> None:
        """Starting Ray takes seconds, so one that is started here serves until `shutdown`."""
        if import_ray("TorchEstimator").is_initialized():
            return
        self.shutdown()
        resources = self._strategy.resources_per_worker if self._strategy else {}
        cpus = math.ceil(self.num_workers * resources.get("CPU", 1))
        self._ray.enter_context(local_ray(cpus, self._strategy.address if self._strategy else None))
        atexit.register(self._ray.close)

    def _pipeline(self, tables: Mapping[str, Table]) -> Pipeline:
        pipeline = Pipeline(
            **{f"{mode}_data": table.dataset for mode, table in tables.items()},
            batch_size=self.batch_size,
            ops=[op for table in tables.values() for op in table.ops],
            num_process=self._num_process,
            shuffle=self.shuffle,
        )
        pipeline.runtime.own_seed = self._seed
        for table in tables.values():
            if isinstance(table.dataset, TableShards):
                table.dataset.runtime = pipeline.runtime
        return pipeline

    def _network(self, layout: Layout) -> "TableNetwork":
        from fe.distribute.pytorch._table_ops import TableNetwork

        return TableNetwork(self._blueprint.models, self._losses, layout)

    def _metric_traces(self, layout: Layout) -> list[Trace]:
        from fe.distribute.pytorch._table_metrics import LabelMetric

        return [LabelMetric(metric, layout.label.key) for metric in self._metrics if layout.label]

    def _schedules_trace(self) -> list["Schedules"]:
        from fe.distribute.pytorch._table_schedules import Schedules

        creator, models = self._scheduler_creator, self._blueprint.models
        return [Schedules(creator, models, self.config, self._frequency, self._schedules)] if creator else []


@dataclasses.dataclass
class _Call:
    """The options of one call of `fit`, `evaluate` or their like."""

    num_steps: int | None
    profile: bool
    reduce_results: bool
    max_retries: int
    info: Mapping[str, Any] | None
    traces: OneOrMany[Trace]
    directory: PathLike | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        if self.num_steps is not None:
            check_count("num_steps", self.num_steps)
        check_choice("profile", self.profile, (True, False))
        check_choice("reduce_results", self.reduce_results, (True, False))
        check_count("max_retries", self.max_retries, minimum=0)
        _dict("info", self.info)


def _dict(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a dict, but got {value!r}.")
    return {} if value is None else value


def _traces(given: OneOrMany[Trace]) -> list[Scheduled[Trace]]:
    traces = to_list(given)
    for trace in all_values(traces):
        check_part(trace, Trace, "traces")
    return traces


def _named(layout: Layout) -> list[Column | None]:
    return [layout.label, *layout.features]


def _frames(**given: tuple[str, Any]) -> dict[str, tuple[str, Any]]:
    """`given`, if its data are Spark's. Any but the first may be None."""
    require("pyspark", "spark", "Training on Spark")
    for at, (name, data) in enumerate(given.values()):
        if not (at and data is None) and handover.spark_frame(data) is None:
            raise TypeError(
                f"{name} must be a Spark DataFrame, not a {type(data).__name__}. Other data goes to fit or evaluate."
            )
    return given


def _concatenated(parts: Sequence[Any]) -> Any:
    """The outputs of several batches, which may be nested, as those of one."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _concatenated([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        return [_concatenated(column) for column in zip(*parts, strict=True)]
    return np.concatenate([np.atleast_1d(part) for part in parts])
