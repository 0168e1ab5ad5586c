"""What the engine shares with fe's own traces."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fe._collective import ALONE, Group
from fe._plan.duration import Duration
from fe._state.progress import Progress

if TYPE_CHECKING:
    from fe._plan.run import RunPlan
    from fe._plan.spec import Decision
    from fe.op.tensorop._tallies import Tallies
    from fe.trace import Trace


@dataclass
class LatestStep:
    """The batch that traces are being told of.

    Attributes:
        values: The batch and the step's outputs, wherever they are: reading them may wait for the device.
        tallies: The totals and counts of those outputs that have a count.
        samples: The size of the batch.
        ahead: How many more steps the present call has taken than the traces have been told of.
        total: How many batches to expect of this data set in this pass, if that is known.
    """

    values: dict[str, Any] = field(default_factory=dict)
    tallies: "Tallies" = field(default_factory=dict)
    samples: int = 0
    ahead: int = 0
    total: int | None = None


@dataclass
class EngineState:
    """Only the engine writes it.

    Attributes:
        total_epochs: That of the latest `fit`, in a run by steps.
        resumes: The `step`, `epoch` and `time` of each resume, and the `changes` that it accepted.
        seed: The run's seed, if its script, or the one that it was resumed from, has set one.
        run_id: What names a run with checkpoints, also after a resume.
        resumed: This `fit` goes on from a checkpoint.
        replayed: That checkpoint is of a run with nothing left to do, so this `fit` must leave its files as they are.
        has_weights: The models hold what this run has trained, from a `fit` or from its checkpoint.
        timed_out: `max_time` has ended this `fit`.
        signal: One that the run is to be saved and ended for, or 0.
        calling: The thread that is taking several steps in one call, before `progress` has counted them.
        decisions: By key, the thresholds of the latest test, prediction or export.
    """

    duration: Duration
    progress: Progress = field(default_factory=Progress)
    latest: LatestStep = field(default_factory=LatestStep)
    group: Group = ALONE
    verbose: int = 1
    total_epochs: int | None = None
    resumes: list[dict[str, Any]] = field(default_factory=list)
    seed: int | None = None
    run_id: str | None = None
    running: bool = False
    resumed: bool = False
    replayed: bool = False
    has_weights: bool = False
    timed_out: bool = False
    signal: int = 0
    calling: int | None = None
    decisions: "dict[str, Decision]" = field(default_factory=dict)
    _plan: "RunPlan | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None, "group": ALONE}

    @property
    def plan(self) -> "RunPlan":
        """That of the present call of `fit`, `evaluate`, `test` or `check`, or of the latest."""
        if self._plan is None:
            raise RuntimeError("This System belongs to no run yet. Pass the trace to an Estimator, and call fit.")
        return self._plan

    @plan.setter
    def plan(self, plan: "RunPlan") -> None:
        self._plan = plan

    @property
    def traces(self) -> list["Trace"]:
        """All the traces of that call, fe's own too."""
        return self._plan.traces.all if self._plan else []

    def say(self, text: str) -> None:
        """Tell the user something, unless the run is quiet."""
        if self.verbose == 1 and not self.group.rank:
            print(text, flush=True)
