"""An Estimator on its way to the workers, and what comes back."""

import io
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import warn
from fe._core.part import Part
from fe._core.seeds import get_seed, host_rng_state, set_host_rng_state, set_seed
from fe._data.pickling import dump, dump_job
from fe._engine.job import Job
from fe._state.attributes import defines_state, save_attributes
from fe.backend._dispatch import get_framework, handle_of
from fe.distribute._models import Address, BuildCall, Member, addresses, live_builds, parts_of
from fe.summary import System

_SHARED_BYTES = 16 << 20
"""Arrays from this size on are not copied out of Ray's object store, and so are read-only on the workers."""

Pickled = tuple[bytes, list[np.ndarray]]


class WorkerTraceback(Exception):
    """The cause of an exception that a worker raised: its traceback there."""


class Failure(NamedTuple):
    """An exception as pickles, of which the best comes first, and as text."""

    forms: list[bytes]
    summary: str
    traceback: str


@dataclass
class Payload:
    """All that a worker needs. Ray stores its arrays once, beside the pickles.

    Attributes:
        calls: The calls of `fe.build`, by their number.
        job: The Job, and the objects that a reply refers to by position.
        device: The name of the device that the caller's Network is on, if it is one of torch's.
    """

    seed: int | None
    generators: Any
    calls: dict[int, Pickled]
    job: Pickled
    device: str | None


class Sender:
    """The caller's side.

    Attributes:
        payload: What to send.
    """

    def __init__(self, job: Job) -> None:
        self._job, estimator = job, job.estimator
        self._device, builds = _torch_device(job), live_builds()
        self._parts = list(addresses(builds))
        # A layer that two models share belongs to the first.
        self._addresses = {id(part): address for part, address in reversed(self._parts)}
        self._needed: set[int] = set()
        self._known: list[Any] = [estimator, estimator.system, estimator.pipeline, estimator.network]
        self._known += [part for model in estimator.network.runtime.models() for part in _flat(parts_of(model))]
        # `_known` comes last, so it holds each class, op and trace by the time that it is pickled.
        sent = self._dump((job, self._known), len(builds), "The Estimator")
        calls = {}
        for number, models in reversed(list(enumerate(builds))):  # A call may need earlier models.
            if number in self._needed:
                names = " and ".join(repr(handle_of(model).name) for model in models.values())
                calls[number] = self._dump(BuildCall.of(models), number, f"The model_fn or optimizer_fn of {names}")
        generators, device = _generators(estimator.system), self._device and str(self._device)
        self.payload = Payload(get_seed(), generators, dict(sorted(calls.items())), sent, device)

    def _dump(self, value: Any, builds: int, what: str) -> Pickled:
        """Pickle `value`, with addresses in place of the parts of the models of the first `builds` calls."""
        seen, listing = set(map(id, self._known)), isinstance(value, tuple)
        stand_in, tensors = _moving(self._device)

        def refer(item: Any) -> Any:
            address = self._addresses.get(id(item))
            if address and address[0] < builds:
                self._needed.add(address[0])
                return address
            if listing and isinstance(item, type | Part) and id(item) not in seen:
                seen.add(id(item))
                self._known.append(item)
            return stand_in(item)

        try:
            header, buffers = dump_job((value, tensors), refer)
        except Exception as error:
            raise TypeError(
                f"{what} holds something that cannot be sent to Ray's workers: {error}. Open files, locks and "
                "connections in a trace's on_begin or a data set's __getitem__. In place of a generator or a "
                "tf.data.Dataset, pass GeneratorDataset a function, or use a class whose __iter__ makes it."
            ) from error
        return header, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]

    def take_outcome(self, reply: bytes) -> None:
        """Make the Estimator look as if it had done the run."""
        outcome, generators, attributes, lost = self._load(reply)
        with ExitStack() as stack:
            if self._device:
                from fe.distribute.pytorch._moving import staying

                stack.enter_context(staying([part for part in self._known if isinstance(part, Part)], self._device))
            self._job.adopt(outcome)
        for part, name, value in attributes:
            setattr(part, name, self._load(value))
        _set_generators(self._job.estimator.system, generators)
        if lost:
            warn(f"{', '.join(lost)} cannot be pickled, so what the run did to it stays on the worker.")

    def error(self, reply: Failure) -> BaseException:
        """The exception that `Receiver.error` described."""
        forms, summary, text = reply
        error: BaseException = RuntimeError(summary)
        for form in forms:
            with suppress(Exception):
                error = self._load(form)
                break
        error.__cause__ = WorkerTraceback(text)
        return error

    def _load(self, reply: bytes) -> Any:
        return _arrived(_load((reply, []), self._known.__getitem__), self._device)


class Receiver:
    """A worker's side."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}
        self._known: list[Any] = []
        self._device: Any = None

    def open(self, payload: Payload) -> Job:
        """Build the models again, and the Estimator around them."""
        set_seed(payload.seed)
        builds: dict[int, dict[int, Any]] = {}
        waiting: list[tuple[Member, Any]] = []
        parts: dict[tuple[int, int], dict[str, list[Any]]] = {}

        def find(address: Address) -> Any:
            number, position, kind, at = address
            model = builds[number][position]
            if (number, position) not in parts:
                parts[number, position] = parts_of(model)
            found = parts[number, position][kind]
            return found[at] if at < len(found) else None  # The model is one of those that wait.

        for number, call in payload.calls.items():
            builds[number] = _arrived(_load(call, find), payload.device and get_framework("torch").device).make(waiting)
        (self._job, self._known), tensors = _load(payload.job, find)
        if payload.device:
            from fe.distribute.pytorch._moving import arrive, redirect

            self._device = _torch_device(self._job)
            arrive(tensors, self._device)
            redirect(self._job.estimator.network.runtime.all_ops(), payload.device, self._device)
        self._positions = {id(item): at for at, item in enumerate(self._known) if item is not None}
        if waiting:
            self._job.prepare()
        for member, model in waiting:
            member.load_into(model)
        self._job.estimator.network.runtime.framework()  # It applies the seed, which must come before the generators.
        _set_generators(self._job.estimator.system, payload.generators)
        self._before = self._other_attributes()
        return self._job

    def outcome(self) -> bytes:
        """What `Sender.take_outcome` takes."""
        changed = {key: value for key, value in self._other_attributes().items() if value != self._before.get(key, b"")}
        attributes = [(self._known[at], name, value) for (at, name), value in changed.items() if value]
        lost = [f"{type(self._known[at]).__name__}.{name}" for (at, name), value in changed.items() if not value]
        outcome = self._job.outcome()
        return self._dump((outcome, _generators(self._job.estimator.system), attributes, lost))

    def error(self, error: BaseException, rank: int) -> Failure:
        """What `Sender.error` takes."""
        forms = []
        with suppress(Exception):  # Pickle calls the class with `args`, which need not be what it takes.
            if str(_load((form := self._dump(error), []), self._known.__getitem__)[0]) == str(error):
                forms.append(form)
        notes = {"__notes__": error.__notes__} if hasattr(error, "__notes__") else {}
        for args, attributes in ((error.args, vars(error)), ((str(error),), notes)):
            with suppress(Exception):
                forms.append(self._dump(_Bare(type(error), args, attributes)))
        summary, text = "".join(traceback.format_exception_only(error)), "".join(traceback.format_exception(error))
        return Failure(forms, summary.strip(), f"On worker {rank}:\n\n{text.rstrip()}")

    def _other_attributes(self) -> dict[tuple[int, str], bytes | None]:
        """The pickles of those attributes of users' ops and traces that are not plain data. None if there is none."""
        found: dict[tuple[int, str], bytes | None] = {}
        for at, part in enumerate(self._known):
            if isinstance(part, Part) and not defines_state(type(part)):
                for name in save_attributes(part, self._job.estimator.network.runtime.models())[1]:
                    found[at, name] = None
                    with suppress(Exception):
                        found[at, name] = self._dump(getattr(part, name))
        return found

    def _dump(self, value: Any) -> bytes:
        stand_in, tensors = _moving(self._device)

        def refer(item: Any) -> Any:
            # Classes go by position too: cloudpickle would replace the methods of the caller's with copies.
            return self._positions[id(item)] if id(item) in self._positions else stand_in(item)

        return dump((value, tensors), refer=refer, large=sys.maxsize)[0]


@dataclass
class _Bare:
    """Is unpickled as an exception, without a call of its `__init__`."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> Any:
        return _exception, (self.kind, self.args), self.attributes


def _exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _flat(parts: dict[str, list[Any]]) -> Sequence[Any]:
    return [part for kind in parts.values() for part in kind]


def _load(pickled: Pickled, find: Callable[[Any], Any]) -> Any:
    header, arrays = pickled

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return find(reference) if isinstance(reference, int | tuple) else reference  # Else it is a stand-in.

    buffers = [array if array.nbytes >= _SHARED_BYTES else array.copy() for array in arrays]
    return Unpickler(io.BytesIO(header), buffers=buffers).load()


def _torch_device(job: Job) -> Any:
    """The device of the Network, or None on TensorFlow, whose tensors are pickled without theirs."""
    framework = job.estimator.network.runtime.framework()
    return framework.device if framework.name == "torch" else None


def _moving(device: Any) -> tuple[Callable[[Any], Any], list[Any]]:
    """What gives the stand-in for a tensor, and the tensors that are to be moved. See `Moving`."""
    if device is None:
        return lambda item: None, []
    from fe.distribute.pytorch._moving import Moving

    moving = Moving(device)
    return moving.stand_in, moving.tensors


def _arrived(loaded: tuple[Any, Sequence[Any]], device: Any) -> Any:
    value, tensors = loaded
    if tensors:
        from fe.distribute.pytorch._moving import arrive

        arrive(tensors, device)
    return value


def _generators(system: System) -> Any:
    return host_rng_state(), system.network.runtime.framework().rng_state()


def _set_generators(system: System, generators: Any) -> None:
    framework = system.network.runtime.framework()
    set_host_rng_state(generators[0])
    # The other side may have no GPU.
    framework.set_rng_state({**framework.rng_state(), **{name: np.array(v) for name, v in generators[1].items()}})
