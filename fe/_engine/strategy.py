"""Where a run takes place."""

from abc import ABC, abstractmethod
from typing import Any

from fe._collective import Group
from fe._engine.job import Job
from fe.backend._dispatch import backend_module, framework_name, handle_of
from fe.backend._placement import Placement


class Strategy(ABC):
    """Has the work of `fit`, `evaluate` and `test` done, in this process or in others. Subclass it for a launcher.

    Attributes:
        shard: Whether `place` spreads each torch model over the workers.
        runs_script: Whether every worker runs the whole script, so that a model which it has sharded can stay so.
    """

    shard = runs_script = False

    @abstractmethod
    def launch(self, job: Job) -> None:
        """Call `job.run(group)` in each process of a group.

        Afterwards the Estimator must look as if it had done the work itself. So every process that goes on with the
        script, but was not the group's first, passes that one's `job.outcome()` to `job.adopt`.
        """

    def place(self, model: Any, group: Group) -> Placement:
        """How `model` lives in `group` during a job. Each member asks, once it has the first one's weights."""
        if self.shard and framework_name(model) != "torch":
            raise TypeError("shard=True is for torch models. Keras models are copied whole to each worker.")
        if group.size == 1 or not group.is_torchs:
            return Placement(model, group)
        if self.shard or handle_of(model).sharded_weights():
            return backend_module("torch", "sharded").Sharded(model, group, stays=self.runs_script)
        return backend_module("torch", "replicated").Replicated(model, group)


class Local(Strategy):
    """This process alone."""

    def launch(self, job: Job) -> None:
        job.run()


class Mirrored(Strategy):
    """The replicas of a `tf.distribute` strategy."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def launch(self, job: Job) -> None:
        if job.estimator.network.runtime.framework().name != "tf":
            raise TypeError("A tf.distribute strategy runs Keras models. For torch, use fe.distribute.Ray or Torchrun.")
        job.run(backend_module("tf", "mirror").Replicas(self._strategy))


def as_strategy(strategy: Any) -> Strategy:
    """The Strategy that an Estimator's argument of that name stands for."""
    if strategy is None or isinstance(strategy, Strategy):
        return strategy or Local()
    if framework_name(strategy) == "tf" and backend_module("tf", "mirror").is_strategy(strategy):
        return Mirrored(strategy)
    raise TypeError(
        "strategy takes fe.distribute.Ray(...), fe.distribute.Torchrun() or a tf.distribute strategy such as "
        f"MirroredStrategy(), but got {strategy!r}."
    )
