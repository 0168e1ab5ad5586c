"""In a step that is not one graph, each call of a model as two: its forward pass, and its backward pass."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fe._core.errors import GraphError
from fe.backend._capture import Captures, Ledgers, Uncapturable
from fe.backend._framework import Tensor
from fe.backend._torch.capture.nests import builder_of, split
from fe.backend._torch.capture.program import Program, capture
from fe.backend._torch.tracing import NOW

if TYPE_CHECKING:
    from fe.backend._torch.handle import TorchHandle


class _Passes:
    """The `Guarded` of a call. Its program pauses after the forward pass, if that has a gradient."""

    def __init__(self, handle: "TorchHandle", call: Callable[[Any], Any], nest: Any) -> None:
        self.weights: list[Tensor] = []
        """The real tensors that may get a gradient."""
        self._call = call
        self.program: Program = capture(self._run, nest, [handle.model])
        self.digest, self.change = self.program.digest, self.program.change
        self.holds, self.interruptions = self.program.holds, self.program.interruptions
        segments = list(self.program.first.walk())
        self._pauses = any(segment.part.ending == "pause" for segment in segments)
        if not self.program.steady:
            raise Uncapturable("it changes the mode of a layer")
        if self._pauses and len(segments) > 2:
            raise Uncapturable("it makes a decision")

    def _run(self, nest: Any, _: Callable[[str], None]) -> Any:
        inputs, outputs, recorder = list[Tensor](), list[Tensor](), NOW.recorder
        builder_of(nest, inputs)
        self.build = builder_of(result := self._call(nest), outputs)
        # Of several outputs a loss may use some, and the weights behind the others must then get no gradient at all.
        places = [at for at, output in enumerate(outputs) if output.requires_grad]
        if not (places and recorder):
            return result
        if len(places) > 1:
            recorder.refuse("gives several tensors that have a gradient")
        self.place, self.weights = places[0], [tensor for tensor in recorder.held.tensors if tensor.requires_grad]
        seed = recorder.pause(tuple, outputs, outputs[self.place])
        return recorder.gradients(outputs[self.place], seed, [*inputs, *self.weights], retain=False)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return self.build(_Graphs.apply(self, *tensors, *self.weights)) if self._pauses else self.program(tensors)


class _Graphs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: _Passes, *given: Tensor) -> Any:
        program = context.program = passes.program
        tensors = program.begin(given[: len(given) - len(passes.weights)])
        outputs, segment = program.run(program.first, tensors)
        context.place, context.numbers = passes.place, sorted(segment.following[0].needs - {*segment.part.brings})
        context.save_for_backward(*map(tensors.__getitem__, context.numbers))
        context.mark_non_differentiable(*(output for at, output in enumerate(outputs) if at != passes.place))
        return outputs

    @staticmethod
    def backward(context: Any, *seeds: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise GraphError(
                "A gradient of a gradient passes through a compiled model. Give the op that takes it the attribute "
                "needs_gradients = True, or leave out compile=True."
            )
        program, first = context.program, context.program.first
        tensors = program.begin(())
        for number, saved in zip(context.numbers, context.saved_tensors, strict=True):
            tensors[number] = saved
        tensors[first.part.brings[0]] = seeds[context.place].contiguous()
        return None, *program.run(first.following[0], tensors)[0]


class ModelGraphs:
    """The `ModelCaptures` of torch."""

    def __init__(self, ledgers: Ledgers, name: str, models: Sequence[Any]) -> None:
        self._ledgers, self._names = ledgers, {id(model): f"{name}, model {n}" for n, model in enumerate(models, 1)}
        self._captures: dict[int, Captures[_Passes]] = {}

    def __enter__(self) -> None:
        self._outer, NOW.models = NOW.models, self

    def __exit__(self, *error: object) -> None:
        NOW.models = self._outer

    def call(
        self,
        handle: "TorchHandle",
        run: Callable[..., Any],
        args: Any,
        kwargs: Any,
        training: bool,
        taps: Sequence[Any],
    ) -> Any:
        """What `run` gives for the model and these arguments."""

        def call(given: Any) -> Any:
            if NOW.recorder:
                NOW.recorder.add_model(handle)
            return run(handle.model, *given, training, taps)

        nest = args, dict(kwargs)
        if (key := id(handle.model)) not in self._names:
            return call(nest)
        if key not in self._captures:
            self._captures[key] = Captures(self._ledgers[self._names[key]], f"Model {handle.name!r}")
        kind, tensors = split(nest)
        layers = handle.nested_layers() if taps else []
        kind = kind, training, torch.is_grad_enabled(), *map(layers.index, taps)
        handle.set_mode(training)
        passes = self._captures[key].find(kind, lambda: _Passes(handle, call, nest))
        return passes(tensors) if passes else call(nest)

    def interruptions(self) -> list[str]:
        return [line for captures in self._captures.values() for line in captures.interruptions()]
