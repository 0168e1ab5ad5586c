"""Take down the operators that some code calls. They run on stand-ins that have shapes but no values.

So no weight changes and no generator moves, and code that wants a value cannot get one unnoticed.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.fx.node import map_aggregate

from fe.backend._capture import Uncapturable
from fe.backend._framework import Tensor
from fe.backend._torch.capture import private, rules
from fe.backend._torch.capture.nests import Builder
from fe.backend._torch.capture.reads import Reads
from fe.backend._torch.capture.tape import Call, Feed, Layout, Part, Ref, Tape, Varies
from fe.backend._torch.capture.witness import unwatched
from fe.backend._torch.private import backward_engine

if TYPE_CHECKING:
    from fe.backend._torch.handle import TorchHandle

_aten = torch.ops.aten
_LITERALS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "detach_")
_MOST_DECISIONS = 32


class Held:
    """The tensors that outlast the code, numbered alike on all ways through it, and all stand-ins that were made."""

    def __init__(self) -> None:
        self.mode = private.FakeTensorMode(allow_fallback_kernels=False)
        self.tensors: list[Tensor] = []
        self.made: list[weakref.ref[Tensor]] = []
        self._stand_ins: dict[int, Tensor] = {}

    def stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            self.tensors.append(tensor)
            fake = self._stand_ins[id(tensor)] = self.empty(Layout.of(tensor))
            fake.fe_number = -len(self.tensors)
        return self._stand_ins[id(tensor)]

    def empty(self, layout: Layout) -> Tensor:
        with self.mode:
            return layout.empty()


def is_plain(tensor: Tensor) -> bool:
    """Whether compiled code can take it."""
    usual = type(tensor) in (torch.Tensor, torch.nn.Parameter, private.FakeTensor) and tensor.layout is torch.strided
    return usual and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_complex())


class Recorder(private.TorchDispatchMode):
    """Makes the tape of one way through the code.

    Args:
        answers: Those of the first decisions. Later ones are answered with False.

    Attributes:
        place: The label of the op that is running.
        refusal: Why there can be no graph, even if the code has caught the exception that said so.
    """

    def __init__(self, held: Held, reads: Reads, answers: Sequence[bool], device: torch.device) -> None:
        super().__init__()
        self.held, self.reads, self.device, self._answers = held, reads, device, answers
        self.tape, self.place = Tape(), ""
        self.refusal: str | None = None
        self._borrowed: set[int] = set()
        """The tensors whose memory is the caller's or NumPy's."""

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or f"{self.place or 'it'} {reason}"
        raise Uncapturable(self.refusal)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """During the block tensors are real, and nothing is taken down."""
        with unwatched(), private.no_function_modes(), private.no_dispatch_modes():
            yield

    def take(self, tensor: Tensor) -> Tensor:
        """The stand-in of an input."""
        if not is_plain(tensor):
            self.refuse("takes a tensor that is sparse, complex or of a class of its own")
        self._borrowed.add(self.tape.size)
        return self._new(Layout.of(tensor)).requires_grad_(tensor.requires_grad)

    def draw(self, draw: Callable[[], Tensor], shape: Sequence[int]) -> Tensor:
        """The float32 numbers that `draw` gives in each run."""
        return self.feed(Feed(draw, Varies.ALWAYS), shape, torch.float32)

    def feed(self, feed: Feed, shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
        """A contiguous tensor that the host makes anew in each run. It may not depend on the graph."""
        with self.aside():
            strides = torch.empty(tuple(shape), device="meta").stride()
            return self._fed(feed, Layout(tuple(shape), strides, dtype, torch.device(device)))

    def outside(self, action: Builder, tensors: Sequence[Tensor], note: str) -> None:
        """Have `action` called with these tensors, between two graphs."""
        with self.aside():
            self._end_part("outside", tensors, action, note)

    def pause(self, build: Builder, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
        """Give the caller what `build` makes of `tensors`. Returns the contiguous tensor with which it goes on."""
        with self.aside():
            part, strides = self._end_part("pause", tensors, build), torch.empty(like.shape, device="meta").stride()
            brought = self._new(Layout.of(like)._replace(strides=strides))
        part.brings = [brought.fe_number]
        self._borrowed.add(brought.fe_number)
        return brought

    def finish(self, build: Builder, tensors: Sequence[Tensor]) -> Tape:
        """The tape, whose result `build` makes of `tensors`."""
        self._end_part("end", tensors, build)
        self.tape.parts.pop()
        return self.tape

    def add_model(self, handle: "TorchHandle") -> None:
        """Take note of a model that is about to be called."""
        with self.aside():
            self.reads.add_model(handle)

    def memory_of(self, tensor: Tensor) -> int:
        """A number that a tensor shares with its views."""
        with self.aside():
            return self.tape.base_of(self._stand_in(tensor).fe_number)

    def gradients(
        self, target: Tensor, seed: Tensor, sources: Sequence[Tensor], retain: bool, higher_order: bool = False
    ) -> list[Tensor | None]:
        """Like `torch.autograd.grad`, whose Python would hide the hooks of the backward pass from a `TensorWitness`."""
        tracked = tuple(source for source in sources if source.requires_grad)
        if not (tracked and target.requires_grad):
            return [None] * len(sources)
        with self.aside():
            run = backward_engine(False)
        found = iter(
            run((target,), (seed,), retain or higher_order, higher_order, tracked, True, accumulate_grad=False)
        )
        return [next(found) if source.requires_grad else None for source in sources]

    def step(
        self, handle: "TorchHandle", weights: Sequence[Tensor], gradients: Sequence[Tensor], conditions: Sequence[Any]
    ) -> None:
        """A step of the model's optimizer, in which each weight moves if its condition holds."""
        rules.step(self, handle, weights, gradients, conditions)

    def _end_part(self, ending: str, tensors: Sequence[Tensor], action: Builder | None, note: str = "") -> Part:
        part = self.tape.parts[-1]
        part.results = [self._stand_in(tensor).fe_number for tensor in tensors]
        part.ending, part.action, part.note = ending, action, note
        self.tape.parts.append(Part())
        return part

    def _new(self, layout: Layout) -> Tensor:
        return self._number(self.held.empty(layout))

    def _number(self, fake: Tensor) -> Tensor:
        fake.fe_number = self.tape.add(fake)
        self.held.made.append(weakref.ref(fake))
        return fake

    def _fed(self, feed: Feed, layout: Layout) -> Tensor:
        self.tape.parts[-1].feeds[self.tape.size] = feed
        return self._new(layout)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, private.FakeTensor):
            if tensor.fake_mode is not self.held.mode or not hasattr(tensor, "fe_number"):
                self.refuse("uses a tensor that did not come from an operator")
            return tensor
        if not is_plain(tensor) or tensor.grad_fn is not None:
            self.refuse("uses a tensor that is sparse, complex, of a class of its own or part of an earlier graph")
        fake = self.held.stand_in(tensor)
        self.tape.layouts[fake.fe_number] = Layout.of(fake)
        return fake

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        with unwatched(), private.no_function_modes():
            if op is _aten.lift_fresh.default:
                return self._constant(args[0])
            if op is private.read_scalar:
                return self._decide(args[0])
            if op.namespace == "profiler":
                return op(*args, **(kwargs or {}))
            return self._call(op, args, kwargs or {})

    def _constant(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, private.FakeTensor):
            return tensor
        fed = self._fed(Feed(lambda: tensor), Layout.of(tensor))
        if tensor.untyped_storage().resizable():
            return self._call(_aten.clone.default, (fed,), {})
        self._borrowed.add(fed.fe_number)
        return fed

    def _decide(self, tensor: Tensor) -> bool:
        answers = self.tape.answers
        if tensor.dtype is not torch.bool:
            self.refuse("reads a number from a tensor")
        if len(answers) == _MOST_DECISIONS:
            self.refuse(f"makes more than {_MOST_DECISIONS} decisions")
        self._end_part("decision", [tensor], None, f"{self.place or 'The model'} makes a decision")
        answers.append(len(answers) < len(self._answers) and self._answers[len(answers)])
        return answers[-1]

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        args, kwargs = map_aggregate((tuple(args), kwargs), self._argument)
        refs = map_aggregate((args, kwargs), lambda v: Ref(v.fe_number) if isinstance(v, torch.Tensor) else v)
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, given[0], args, refs)
        changed = self._check(op, args, kwargs)
        try:
            with self.held.mode:
                result = op(*args, **kwargs)
        except private.NEEDS_VALUES:
            self.refuse(f"calls {op.overloadpacket.__name__}, whose result needs the values of a tensor")
        several = isinstance(result, tuple | list)
        gives: list[tuple[int, int | None]] = []
        call = Call(op, refs[0], refs[1], gives)
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        for at, item in enumerate(result if several else [result]):
            if isinstance(item, _LITERALS) or any(item is tensor for tensor in changed):
                continue
            if not (isinstance(item, torch.Tensor) and is_plain(item)) or hasattr(item, "fe_number"):
                self.refuse(f"calls {op.overloadpacket.__name__}, whose result is no plain tensor")
            if op is _aten.detach.default:
                self._number(item).fe_number = args[0].fe_number
            elif first is not None and private.storage_of(item) == private.storage_of(first):
                self.tape.views[self._number(item).fe_number] = call, at if several else None
            else:
                gives.append((self._number(item).fe_number, at if several else None))
        if gives or changed:
            self.tape.parts[-1].calls.append(call)
        elif result is None:
            self.refuse(f"calls {op.overloadpacket.__name__}, a check that a graph would leave out")
        return given[0] if changed and result is first else result

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._stand_in(value)
        if not isinstance(value, _LITERALS):
            self.refuse(f"gives an operator a {type(value).__name__}")
        return value

    def _check(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Refuse a call that a graph would not repeat faithfully. Returns the tensors that it changes."""
        name, changed = op.overloadpacket.__name__, list[Tensor]()
        # This kernel keeps what its gradient needs only if it finds that gradients are being recorded.
        if op.namespace != "aten" or name == "mkldnn_rnn_layer":
            self.refuse(f"calls the operator {op}")
        for at, argument in enumerate(private.arguments_of(op)):
            if argument.alias_info and argument.alias_info.is_write:
                if argument.kwarg_only:
                    self.refuse(f"calls {name} with out=")
                changed += args[at] if isinstance(args[at], list) else [args[at]]
        bases = {self.tape.base_of(tensor.fe_number) for tensor in changed}
        if bases & self._borrowed:
            self.refuse("changes its input, or an array, in place")
        self.tape.changed |= bases
        return changed

    def _reshape_in_place(self, op: Any, tensor: Tensor, args: Any, refs: Any) -> Tensor:
        """The tensor becomes a view of what it was."""
        name = op.overloadpacket.__name__
        # Autograd would later make such a view anew from its base, without this call.
        is_tracked_view = tensor.requires_grad and private.is_view(tensor)
        if name not in _RESHAPING_IN_PLACE or tensor is not args[0] or is_tracked_view:
            self.refuse(f"calls {name}")
        with self.held.mode:
            op(*args)
        viewing = getattr(getattr(_aten, name[:-1]), "int" if name == "transpose_" else op.__name__.partition(".")[2])
        self.tape.views[self._number(tensor).fe_number] = Call(viewing, refs[0], refs[1], ()), None
        return tensor
