"""Who takes part, and the ratios that `fe` aims for. Importing this loads no framework."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Runner:
    """A way to train.

    Attributes:
        framework: "torch" or "tf". The module `on_<framework>` makes and applies the models.
        function: The module and name of a function that takes a `Session` and `options`, trains the session's model,
            and returns the number of steps that it took.
    """

    name: str
    framework: str
    function: str
    workloads: tuple[str, ...] = ("mlp", "lenet", "resnet9")
    options: dict[str, Any] = field(default_factory=dict)


_SMALL = ("mlp", "lenet")
_BY_32 = {"steps_per_execution": 32}

# In the order of their turns: those that a target compares are neighbours, so that little drifts between them.
RUNNERS = {
    runner.name: runner
    for runner in (
        Runner("lightning", "torch", "on_lightning.fit"),
        Runner("ignite", "torch", "on_ignite.fit"),
        Runner("plain", "torch", "on_torch.plain"),
        Runner("fe", "torch", "on_fe.fit"),
        Runner("tuned", "torch", "on_torch.tuned"),
        Runner("fe-32", "torch", "on_fe.fit", ("mlp",), _BY_32),
        Runner("tape", "tf", "on_tf.tape", _SMALL),
        Runner("keras", "tf", "on_tf.fit", _SMALL),
        Runner("fe-tf", "tf", "on_fe.fit", _SMALL),
        Runner("fe-tf-32", "tf", "on_fe.fit", _SMALL, _BY_32),
        Runner("keras-32", "tf", "on_tf.fit", _SMALL, _BY_32),
    )
}

PLAIN = {"torch": "plain", "tf": "tape"}
"""The plain loop of each framework."""


class Target(NamedTuple):
    """The least ratio of "speed", or the greatest of "memory", of `runner` to `peer`."""

    workload: str
    measure: str
    runner: str
    peer: str
    bound: float


TARGETS = [
    Target("mlp", "speed", "fe", "plain", 1.5),
    Target("mlp", "speed", "fe", "tuned", 0.8),
    Target("lenet", "speed", "fe", "plain", 1.5),
    Target("lenet", "speed", "fe", "tuned", 0.95),
    Target("resnet9", "speed", "fe", "plain", 1.2),
    Target("resnet9", "speed", "fe", "tuned", 0.95),
    Target("mlp", "speed", "fe-tf", "keras", 1.5),
    Target("lenet", "speed", "fe-tf", "keras", 1.0),
    Target("mlp", "speed", "fe-tf-32", "keras-32", 1.0),
    Target("lenet", "speed", "fe-tf-32", "keras-32", 1.0),
    *(
        Target(workload, "memory", runner.name, PLAIN[runner.framework], 1.15)
        for runner in RUNNERS.values()
        if runner.function == "on_fe.fit"
        for workload in runner.workloads
    ),
]
