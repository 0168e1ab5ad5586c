"""The engine's side of a Pipeline: its plans, its loaders, and the state that they share."""

import functools
import secrets
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fe._collective import ALONE, Group
from fe._core.attributes import attributes_kept
from fe._core.errors import GraphError
from fe._core.modes import Phase
from fe._core.part import made_at
from fe._core.seeds import get_seed
from fe._data.entry import DataEntry, named_sources
from fe._data.fitting import Fitting
from fe._data.loader import Loader
from fe._data.manager import WorkerManager
from fe._data.opening import Request
from fe._data.shards import TrialLoader, sharded_loader
from fe._plan.duration import PassLength
from fe._plan.node import resolve, walk
from fe._plan.pipeline import OpPlan, PipelinePlan
from fe.op._ranges import Ranges, follow_ranges
from fe.op._scales import refuse_mixed_scales
from fe.op.numpyop._generators import Salts
from fe.op.numpyop.numpyop import Batch, NumpyOp
from fe.schedule.schedule import current_value

if TYPE_CHECKING:
    from fe.pipeline import Pipeline

_DEFAULT_BATCH = Batch()


class PipelineRuntime:
    """Reads the ops, the batch size and the number of workers from `pipeline` each time, as a script may change them.

    Attributes:
        data: By mode, the data as it was given, with a DataEntry in place of each data set.
        max_skipped: The share of samples that may raise and be skipped. None lets the first error through.
        balance: A key whose classes come equally often in training.
        own_seed: The seed of a script that has set none.
        skipped: The samples that were skipped: mode, epoch, ds_id, index, file, op and error.
    """

    def __init__(
        self,
        pipeline: "Pipeline",
        data: dict[str, Any],
        shuffle: bool,
        max_skipped: float | None,
        whole_batches: bool,
        worker_timeout: float | None,
        balance: str | None,
    ) -> None:
        self._pipeline, self._whole_batches = pipeline, whole_batches
        self.data, self.shuffle, self.max_skipped, self.balance = data, shuffle, max_skipped, balance
        self.own_seed = secrets.randbits(63)
        self.skipped: list[dict[str, Any]] = []
        self.manager = WorkerManager(worker_timeout)
        self._restored_seed: int | None = None
        self._salts: Salts = {}
        self._drained = 0
        self.fitting = Fitting(self)
        self.fitting.claim()

    @property
    def seed(self) -> int:
        """What the order of the samples, and every draw of an op, follow from."""
        return next(seed for seed in (self._restored_seed, get_seed(), self.own_seed) if seed is not None)

    def all_ops(self) -> list[NumpyOp]:
        return walk(self._pipeline.ops)

    def all_sources(self) -> list[tuple[str, str, DataEntry]]:
        """Each data set of any epoch, with its mode and ds_id."""
        return [(mode, *pair) for mode, data in self.data.items() for pair in named_sources(data)]

    def names(self, mode: str) -> list[str]:
        """The ds_ids that `mode` has in any epoch."""
        return list(dict.fromkeys(name for name, _ in named_sources(self.data.get(mode))))

    def sources(self, mode: str, epoch: int) -> dict[str, DataEntry]:
        """The data sets of `mode` in `epoch`, by ds_id."""
        data = current_value(self.data.get(mode), epoch)
        found = {
            name: current_value(item, epoch) for name, item in (data if isinstance(data, dict) else {"": data}).items()
        }
        return {name: source for name, source in found.items() if source is not None}

    def expected_steps(self, epoch: int, length: PassLength) -> int | None:
        """How many batches a pass over the training data should give. None if a stream's length is unknown."""
        steps = [self.loader(Phase("train", epoch, name), None, *length).steps for name in self.sources("train", epoch)]
        return None if None in steps else sum(filter(None, steps))

    def plan_ops(self, phase: Phase, batch_size: int | None) -> OpPlan:
        """The plan of the ops that are active in `phase`."""
        nodes = self.fitting.own(resolve(self._pipeline.ops, phase, "pipeline op "))
        refuse_mixed_scales(nodes)
        return OpPlan.of(follow_ranges(nodes, {})[0], phase, batch_size, _DEFAULT_BATCH)

    def plan(self, phase: Phase) -> PipelinePlan:
        """What the Pipeline does in `phase`."""
        size = current_value(self._pipeline.batch_size, phase.epoch)
        size = current_value(size.get(phase.mode), phase.epoch) if isinstance(size, Mapping) else size
        source = self.sources(phase.mode, phase.epoch).get(phase.ds_id)
        names = [name or phase.ds_id for name in source.part_names()] if source else []
        parts = tuple((name, self.plan_ops(phase._replace(ds_id=name), size)) for name in names)
        if parts and phase.ds_id not in ("", *names):
            for op in walk(self._pipeline.ops):
                if op.ds_id & {phase.ds_id, f"!{phase.ds_id}"}:
                    raise GraphError(f"Ops choose the parts of {phase.ds_id!r} by their names, {names}.\n{made_at(op)}")
        return PipelinePlan(source, parts[0][1] if parts else self.plan_ops(phase, size), parts)

    def ranges(self, phase: Phase) -> Ranges:
        """The keys of the batches of `phase` that an op scaled to [0, 1]."""
        plan = self.plan(phase)
        ends = [follow_ranges(ops.nodes, {})[1] for _, ops in plan.parts or [("", plan.ops)]]
        doubt = "the other parts of the InterleaveDataset"
        return {key: max(other.get(key, doubt) for other in ends) for end in ends for key in end}

    def keys(self, phase: Phase, given: Iterable[str] | None = None) -> set[str]:
        """The keys that every batch of `phase` has. Raises a GraphError if an op reads one that is not there.

        `given` stands in for the data set's keys, as in infer mode.
        """
        plan = self.plan(phase)
        if given is not None:
            return plan.ops.check(given, phase, self._pipeline.ops)
        try:
            keys = self.check_keys(phase)
        except Exception as error:
            if isinstance(error, GraphError) or plan.source is None:
                raise
            keys = None  # Loading names the sample at fault, or skips it.
        plans = [ops for _, ops in plan.parts] or [plan.ops]
        if keys is not None and not any(ops.options.collate_fn for ops in plans):
            return keys
        steps = len(plan.source.dataset.pattern) if plan.parts and plan.source else 1
        with attributes_kept(self.all_ops()), self.loader(phase, first=steps, warmup=True) as loader:
            return set.intersection(*map(set, loader))

    def check_keys(self, phase: Phase) -> set[str]:
        """Check the keys without running any op."""
        plan = self.plan(phase)
        if plan.source is None:
            raise ValueError(f"The Pipeline has no data in {phase}.")
        parts = zip(plan.parts or [(phase.ds_id, plan.ops)], plan.source.keys(self.seed), strict=True)
        return set.intersection(
            *(ops.check(keys, phase._replace(ds_id=name), self._pipeline.ops) for (name, ops), keys in parts)
        )

    def loader(
        self,
        phase: Phase,
        keys: Iterable[str] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        warmup: bool = False,
        shuffle: bool | None = None,
        in_process: bool = False,
        group: Group = ALONE,
        first: int | None = None,
        divisible: bool = False,
    ) -> Loader:
        """The batches of `phase`, this rank's shard of them in `group`, or each as a `Divisible`.

        `Request` explains the other arguments.
        """
        plan = self.plan(phase)
        if plan.source is None:
            raise ValueError(f"The Pipeline has no data in {phase}.")
        self.fitting.settle(plan.nodes)
        request = Request(
            self.seed,
            self.shuffle and phase.mode == "train" if shuffle is None else shuffle,
            None if keys is None else frozenset(keys),
            steps,
            max_steps,
            warmup,
            self.max_skipped,
            self.skipped,
            functools.partial(self.check_keys, phase),
            self._whole_batches,
            self._salts,
            first=first,
            balance=self.balance,
        )
        self.manager.size = self._pipeline.num_process
        manager = None if in_process or self._pipeline.num_process == 0 else self.manager
        if group.size > 1:
            return sharded_loader(plan, phase, request, manager, group)
        return (TrialLoader if divisible else Loader)(plan, phase, request, manager)

    def drain_skipped(self) -> list[dict[str, Any]]:
        """The samples that were skipped since the last call."""
        records, self._drained = self.skipped[self._drained :], len(self.skipped)
        return [dict(record) for record in records]

    def release(self) -> None:
        """After a run: end the workers, which start again when they are needed, and any pass that was left midway."""
        self.manager.release()
        for _, _, source in self.all_sources():
            source.release()

    def state_dict(self) -> dict[str, Any]:
        """The seeds. The data sets and the ops have their own state."""
        self.fitting.claim()  # The state of the ops is taken next.
        return {"seed": self.seed, "salts": dict(self._salts), "drained": self._drained}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.fitting.claim()
        self._restored_seed, self._drained = int(state["seed"]), state["drained"]
        self._salts.update(state.get("salts", {}))
