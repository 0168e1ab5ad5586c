"""The traces of one run: the user's, and fe's own around them."""

import itertools
from collections.abc import Sequence, Set
from contextlib import ExitStack
from typing import Any

from fe._core.errors import GraphError
from fe._core.files import Location, check_writable
from fe._core.keys import base_key
from fe._core.modes import selects
from fe._core.part import check_part, made_at
from fe._core.previous import Previous
from fe._core.tenancy import Tenancy
from fe._engine.logs.history import History, SkipReporter, norm_reporters, skipping_updates
from fe._engine.logs.means import Means
from fe._engine.order import in_order
from fe._plan.spec import CheckpointPolicy, TraceSpec
from fe.schedule.schedule import all_values, current_values
from fe.summary import System
from fe.trace import Trace


class TraceSet:
    """Knows which traces take part at each point of a run, and where they run.

    Args:
        given: The Estimator's traces and schedulers of traces.
        added: Traces that the engine or a strategy adds, such as the console.
        system: The run.
        modes: The modes of the run.
        monitored: The keys to log besides the losses.

    Attributes:
        all: Those that take part in any epoch, in order.
        merged: Those of them that tally each worker's shard of a batch.
    """

    means: Means

    def __init__(
        self, given: Sequence[Any], added: Sequence[Trace], system: System, modes: Sequence[str], monitored: Set[str]
    ) -> None:
        for trace in all_values(given):
            check_part(trace, Trace, "Estimator(traces=...)")
        self.given, self._added, self._system, self._monitored = list(given), list(added), system, monitored
        self._taking_part = [
            trace
            for trace in all_values([*given, *added])
            if any(selects(trace.mode, mode) for mode in modes)
            and ("train" in modes or not trace.__fe_spec__().fit_only)
        ]
        self._own: list[Trace] = []
        self.all: list[Trace] = list(self._taking_part)
        self.merged: list[Trace] = []
        self._tenancy: Tenancy | None = None

    def bind(self) -> None:
        """Give every trace the system, whose plan must hold this set. Traces then settle their keys."""
        system = self._system
        self._bind(self._taking_part)
        if not self._own:
            watched = {base_key(key) for trace in self._taking_part for key in trace.__fe_spec__().monitors}
            skippable = {op.loss_name for op in skipping_updates(system)}
            self.means = Means(system.network.get_loss_keys(), self._monitored, watched, skippable)
            self._own = [SkipReporter(), self.means, *norm_reporters(system), History(self._monitored)]
            self.all = in_order([*self._own, *self._taking_part], [""])
            written = {key for trace in self._taking_part for key in trace.outputs}
            tallying = [trace for trace in self.all if trace.__fe_spec__().placement == "merged"]
            self.merged = [trace for trace in tallying if not written.intersection(trace.inputs)]
            self._bind(self.all)

    def _bind(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            trace.system = self._system
        for trace in traces:
            if bind := trace.__fe_spec__().bind:
                bind()

    @property
    def here(self) -> list[Trace]:
        """The traces that run on this worker."""
        if not self._system.engine.group.rank:
            return self.all
        return [trace for trace in self.all if trace.every_worker or trace in self.merged]

    def is_own(self, trace: Trace) -> bool:
        """Whether the engine or a strategy added this trace, rather than the user."""
        return any(trace is own for own in (*self._own, *self._added))

    def scheduled(self, epoch: int) -> list[Trace]:
        """The given and added traces that are present in `epoch`."""
        taking_part = set(map(id, self._taking_part))
        return [trace for trace in current_values([*self.given, *self._added], epoch) if id(trace) in taking_part]

    def of_span(self, mode: str, epoch: int, ds_ids: Sequence[str]) -> list[Trace]:
        """The traces that take part in one mode of one epoch on any of `ds_ids`, in order."""
        active = {
            id(trace): trace
            for trace in (*self._own, *self.scheduled(epoch))
            if selects(trace.mode, mode) and any(selects(trace.ds_id, ds_id) for ds_id in ds_ids)
        }
        return in_order(active.values(), ds_ids)

    def checkpoint_policy(self) -> CheckpointPolicy | None:
        """Where and when the run is to be saved, if a trace asks for that."""
        items = [*self.given, *self._added]
        asking = [trace for trace in all_values(items) if trace.__fe_spec__().checkpoints]
        for trace in asking[1:]:
            raise GraphError(f"A run can have only one RestoreWizard.\n{made_at(trace)}")
        for trace in asking:
            if not any(item is trace for item in items):
                raise GraphError(
                    f"RestoreWizard must see every epoch, so take it out of its scheduler.\n{made_at(trace)}"
                )
            return trace.__fe_spec__().checkpoints
        return None

    def check_folders(self) -> None:
        """Refuse a folder that a trace could not write into, and a file that two traces would share."""
        checked: set[Location] = set()
        for trace in self._writers():
            for folder in set(trace.__fe_spec__().folders) - checked:
                try:
                    check_writable(folder)
                except OSError as error:
                    reason = f"{type(trace).__name__} needs a folder that can be written to, but {folder} is not"
                    raise type(error)(f"{reason}: {error.strerror or error}.\n{made_at(trace)}") from None
                checked.add(folder)
        self._refuse_shared_files()

    def start(self) -> None:
        """Let each trace of a `fit` set aside what an earlier run left in its way."""
        engine = self._system.engine
        previous = Previous(new_run=not engine.resumed and engine.plan.first_pass == 1)
        self._refuse_shared_files()  # A resume may have changed their names.
        policy = self.checkpoint_policy()
        tenancy = Tenancy(engine.run_id if policy and not policy.quiet else None)
        for spec in (trace.__fe_spec__() for trace in self._writers()):
            if spec.on_start:
                previous.taken_over = engine.resumed and not engine.replayed and tenancy.has_lost(spec.files())
                spec.on_start(previous)
        if not engine.replayed:
            tenancy.take(path for spec in self._file_owners() for path in spec.files())
            self._tenancy = tenancy

    def _file_owners(self) -> list[TraceSpec]:
        """Of each trace that takes part in the run and sets an earlier run's files aside."""
        return [spec for spec in (trace.__fe_spec__() for trace in self._taking_part) if spec.on_start]

    def _writers(self) -> list[Trace]:
        """The given traces. In a `fit`, those that write only in a later `test` are among them."""
        fits, taking_part = self._system.engine.plan.fits, set(map(id, self._taking_part))
        return [trace for trace in all_values(self.given) if fits or id(trace) in taking_part]

    def _refuse_shared_files(self) -> None:
        files = [(trace, {path.resolve() for path in trace.__fe_spec__().files()}) for trace in self._writers()]
        for (first, its), (second, others) in itertools.combinations(files, 2):
            for path in sorted(its & others, key=str):
                if "*" not in path.name or self._meet(first, second):
                    raise GraphError(
                        f"{type(first).__name__} and {type(second).__name__} would write the same file, {path}. Give "
                        f"one of them another folder or name: for a saver, a weights_name or a model_name.\n"
                        f"{made_at(first)}\n{made_at(second)}"
                    )

    def _meet(self, *traces: Trace) -> bool:
        """Whether some epoch has all these traces."""
        present = (set(map(id, current_values(self.given, number))) for number in self._system.engine.plan.passes)
        return any(ids.issuperset(map(id, traces)) for ids in present)

    def close(self, error: BaseException | None) -> None:
        """Close this worker's traces in order, all of them even if one fails to close."""
        with ExitStack() as stack:
            for trace in reversed(self.here):
                stack.callback(trace.on_close, error)
        tenancy, self._tenancy = self._tenancy, None
        if tenancy and error is None and self._system.engine.run_id:
            tenancy.leave((spec.files(), spec.knows_files) for spec in self._file_owners())
