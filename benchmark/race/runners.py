"""Who takes part, and the ratios that `fe` aims for. Importing this loads no framework."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from race.workloads import WORKLOADS

MODELS = {"torch": "torch_models", "tf": "on_tf", "jax": "on_jax"}
"""The module that makes and applies the models of each framework."""


@dataclass(frozen=True)
class Runner:
    """A way to train.

    Attributes:
        framework: A key of `MODELS`.
        function: The module and name of a function that takes a `Session` and `options`, trains the session's model,
            and returns the number of steps that it took.
    """

    name: str
    framework: str
    function: str
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    options: dict[str, Any] = field(default_factory=dict)


_SMALL = ("mlp", "lenet")
_CLASSIFIERS = (*_SMALL, "resnet9")
_COMPILED = {"compile": True}
_BY_32 = {"steps_per_execution": 32}

# In the order of their turns: those that a target compares are neighbours, so that little drifts between them.
RUNNERS = {
    runner.name: runner
    for runner in (
        Runner("lightning", "torch", "on_lightning.fit", _CLASSIFIERS),
        Runner("ignite", "torch", "on_ignite.fit", _CLASSIFIERS),
        Runner("by-hand-c", "torch", "on_compiled.fit", _SMALL),
        Runner("fe-c-32", "torch", "on_fe.fit", ("mlp",), _COMPILED | _BY_32),
        Runner("plain", "torch", "on_torch.plain"),
        Runner("fe-c", "torch", "on_fe.fit", options=_COMPILED),
        Runner("fe", "torch", "on_fe.fit"),
        Runner("tuned", "torch", "on_torch.tuned"),
        Runner("fe-32", "torch", "on_fe.fit", ("mlp",), _BY_32),
        Runner("tape", "tf", "on_tf.tape", _SMALL),
        Runner("keras", "tf", "on_tf.fit", _SMALL),
        Runner("fe-tf", "tf", "on_fe.fit", _SMALL),
        Runner("fe-tf-32", "tf", "on_fe.fit", _SMALL, _BY_32),
        Runner("keras-32", "tf", "on_tf.fit", _SMALL, _BY_32),
        Runner("keras-c-32", "tf", "on_tf.fit", ("mlp",), _COMPILED | _BY_32),
        Runner("fe-tf-c-32", "tf", "on_fe.fit", ("mlp",), _COMPILED | _BY_32),
        Runner("tape-c-32", "tf", "on_tf.xla_loop", ("mlp",), _BY_32),
        Runner("jax", "jax", "on_jax.fit", ("mlp",)),
        Runner("jax-scan", "jax", "on_jax.fit", ("mlp",), {"scan": True}),
    )
}

PLAIN = {"torch": "plain", "tf": "tape"}
"""The plain loop of each framework. JAX has none."""


class Target(NamedTuple):
    """The least ratio of "speed", or the greatest of "memory", of `runner` to `peer`."""

    workload: str
    measure: str
    runner: str
    peer: str
    bound: float


HEADLINE = [
    Target("mlp", "speed", "fe-c", "plain", 5),
    Target("mlp", "speed", "fe-c-32", "plain", 7),
    Target("mlp", "speed", "fe-tf-c-32", "keras-c-32", 3),
    *(Target(workload, "speed", "fe-c", "fe", 1.0) for workload in WORKLOADS),
    *(Target(workload, "speed", "fe", "tuned", 0.97) for workload in ("lenet", "resnet9", "transformer")),
]
"""The targets of the compiled step, and of the default beside the tuned loop."""

TARGETS = [
    *HEADLINE,
    Target("mlp", "speed", "fe", "plain", 1.5),
    Target("mlp", "speed", "fe", "tuned", 0.8),
    Target("lenet", "speed", "fe", "plain", 1.5),
    Target("resnet9", "speed", "fe", "plain", 1.2),
    Target("mlp", "speed", "fe-tf", "keras", 1.5),
    Target("lenet", "speed", "fe-tf", "keras", 1.0),
    Target("mlp", "speed", "fe-tf-32", "keras-32", 1.0),
    Target("lenet", "speed", "fe-tf-32", "keras-32", 1.0),
    *(
        Target(workload, "memory", runner.name, PLAIN[runner.framework], 1.15)
        for runner in RUNNERS.values()
        if runner.function == "on_fe.fit" and "compile" not in runner.options
        for workload in runner.workloads
    ),
]
