"""Running a step on TensorFlow."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fe._core.cores import cpu_count
from fe._core.part import Part
from fe._core.seeds import host_rng_kept
from fe.backend._framework import Framework, Invoke, Numbers, Result, StepFunction, Tensor, Values
from fe.backend._handle import ModelHandle
from fe.backend._tensorflow import control, draws, masks, penalties, private
from fe.backend._tensorflow.function import GraphFunction
from fe.backend._tensorflow.handle import KerasHandle, compute_in
from fe.backend._tensorflow.watched import WatchedFunction


class _Slot:
    def __init__(self, value: Any) -> None:
        if tf.is_symbolic_tensor(value):  # Zeros for a weight that was unfrozen between two steps.
            value = tf.get_static_value(value)
        with tf.init_scope():
            # An int32 variable would live on the host, and a GPU step would wait for it.
            self._variable = tf.Variable(value, trainable=False, dtype=tf.int64 if isinstance(value, int) else None)

    def get(self) -> Any:
        return self._variable.read_value()

    def set(self, value: Any) -> None:
        self._variable.assign(value, read_value=False)

    def add(self, value: Any) -> None:
        self._variable.assign_add(value, read_value=False)


class TensorFlow(Framework):
    name = "tf"
    compiles_steps = True
    in_use = False
    """Until there is a model or a Network, its devices are left unstarted: started, it takes most of a GPU's memory."""

    def __init__(self) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"fe runs Keras models on TensorFlow, but Keras is set to {keras.backend.backend()!r}. "
                "Set KERAS_BACKEND=tensorflow before Keras is imported."
            )
        self.num_gpus = len(tf.config.get_visible_devices("GPU"))
        self.asynchronous = self.num_gpus > 0
        self.device = "/GPU:0" if self.num_gpus else "/CPU:0"

    def threads(self) -> int:
        asked = tf.config.threading.get_intra_op_parallelism_threads()
        return asked or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or cpu_count()

    def own(self) -> Framework:
        self.in_use = True
        private.make_global_generator()
        return self

    def find_device(self, device: Any) -> str:
        kind = "gpu|cuda" if self.num_gpus else "cpu"
        if not re.fullmatch(f"/?(device:)?({kind})(:0)?", str(device).lower()):
            raise ValueError(
                f"device is {device!r}, but TensorFlow runs on {self.device!r} here, and cannot move a model. Choose "
                "its device with tf.config.set_visible_devices at the top of the script, and leave `device` out."
            )
        return self.device

    @contextmanager
    def without_tf32(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def reseed(self, seed: int) -> None:
        with host_rng_kept():
            keras.utils.set_random_seed(seed % 2**32)
        private.seed_global_generator(seed % 2**31, at_once=self.in_use)

    def _ask_for_determinism(self) -> None:
        tf.config.experimental.enable_op_determinism()

    def rng_state(self) -> dict[str, np.ndarray]:
        with host_rng_kept():  # The generator is made on first use, from `random`.
            return {"keras": np.array(private.global_seed_generator().state.numpy()), **draws.draw_state()}

    def set_rng_state(self, state: Mapping[str, np.ndarray]) -> None:
        with host_rng_kept():
            private.global_seed_generator().state.assign(state["keras"])
        draws.set_draw_state(state)

    def is_model(self, value: Any) -> bool:
        return isinstance(value, keras.Model)

    def handle(self, model: Any) -> ModelHandle:
        return KerasHandle(model, self)

    def building(self, precision: str | None) -> AbstractContextManager[Any]:
        return compute_in(precision)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor | keras.Variable) or tf.is_tensor(value)

    def to_tensor(self, array: Any) -> Tensor:
        if not isinstance(array, np.ndarray) and self.is_tensor(array) and not isinstance(array, keras.Variable):
            return array
        values = np.asarray(array)
        kind = values.dtype.kind
        if kind == "O" and not all(isinstance(item, str | bytes) for item in values.flat):
            return array
        if kind in "mM":
            return array
        if kind == "T":
            values = values.astype(object)
        values = values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
        return tf.constant(values) if self.num_gpus else private.host_tensor(values)

    def wait(self) -> None:
        if self.num_gpus:
            tf.test.experimental.sync_devices()

    def is_traced(self, tensor: Tensor) -> bool:
        return tf.is_symbolic_tensor(tensor)

    def overwrite(self, tensor: Tensor, value: Any) -> bool:
        if fits := hasattr(tensor, "assign") and tuple(tensor.shape) == tuple(getattr(value, "shape", (None,))):
            tensor.assign(value)
        return fits

    def to_host(self, value: Any) -> Tensor:
        return self.to_tensor(value)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = self.dense(tensor)
        array = np.asarray(tensor.numpy())
        return array.astype(np.float32) if array.dtype.kind == "V" else array

    def describe(self, tensor: Tensor) -> tuple[tuple[int | None, ...], str]:
        return tuple(tensor.shape) if tensor.shape != tf.TensorShape(None) else (), tf.as_dtype(tensor.dtype).name

    def ones(self, shape: Sequence[int], dtype: str) -> Tensor:
        return tf.fill(shape, "") if dtype == "string" else tf.ones(shape, dtype)

    def recording(self, enabled: bool, overwritten: Sequence[ModelHandle] = ()) -> AbstractContextManager[Any]:
        # A tape keeps the values that it read, so later updates cannot disturb it.
        return _recording() if enabled else nullcontext()

    @contextmanager
    def paused(self, tape: Any) -> Iterator[None]:
        with tape.stop_recording() if tape is not None and private.is_recording(tape) else nullcontext():
            yield

    def detach(self, value: Any) -> Any:
        if isinstance(value, tf.Tensor) and value.dtype.is_floating:
            return masks.with_mask_of(value, tf.stop_gradient(value))
        return value

    def carry_masks(self, given: Any, outputs: Values) -> Values:
        return masks.carry(given, outputs)

    def watch(self, tensor: Tensor, tape: Any) -> Tensor:
        _need(tape).watch(tensor.value if isinstance(tensor, keras.Variable) else tensor)
        return tensor

    def gradients(
        self, target: Tensor, sources: Sequence[Tensor], tape: Any, retain: bool, higher_order: bool = False
    ) -> list[Tensor | None]:
        sources = [source.value if isinstance(source, keras.Variable) else source for source in sources]
        if not higher_order:
            with self.paused(_need(tape)):
                return list(tape.gradient(target, sources))
        with private.recording_unannounced(_need(tape)):
            return list(tape.gradient(target, sources))

    def while_loop(
        self, condition: Callable[[Values], Any], body: Callable[[Values], Values], values: Values, limit: int | None
    ) -> Values:
        if tf.executing_eagerly():
            return super().while_loop(condition, body, values, limit)
        return control.while_loop(condition, body, values, limit)

    def switch(self, index: Any, branches: Sequence[Callable[[], Values]]) -> Values:
        return super().switch(index, branches) if tf.executing_eagerly() else control.switch(index, branches)

    def when(self, condition: Any, action: Callable[[], None]) -> None:
        control.when(condition, action)

    def compile(
        self, step: Callable[[Values, Numbers, Invoke], Result], jit: bool = False, ops: Sequence[Part] | None = None
    ) -> StepFunction[Numbers, Result]:
        return GraphFunction(step, jit) if ops is None else WatchedFunction(step, ops, jit)

    def slot(self, value: Any) -> _Slot:
        return _Slot(value)

    def where(self, condition: Any, yes: Any, no: Any) -> Any:
        dtype = next((v.dtype for v in (yes, no) if tf.is_tensor(v)), tf.int64 if isinstance(yes, int) else tf.float32)
        return tf.where(condition, tf.convert_to_tensor(yes, dtype), tf.convert_to_tensor(no, dtype))

    def mean(self, tensor: Tensor) -> Tensor:
        tensor = _wide(tf.convert_to_tensor(tensor))
        return tensor if tensor.shape.rank == 0 else tf.reduce_mean(tensor)

    def all_finite(self, tensors: Sequence[Tensor]) -> Any:
        # A sum is one pass and one op. It overflows only for values so near the limit that no step could use them.
        sums = [tf.cast(tf.reduce_sum(_wide(_elements(tensor))), tf.float32) for tensor in tensors]
        return tf.math.is_finite(tf.add_n(sums))

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return tf.zeros(tensor.shape, tensor.dtype)

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient

    def scaled(self, tensors: Sequence[Tensor], factor: Any) -> list[Tensor]:
        return [tf.math.scalar_mul(tf.cast(factor, tensor.dtype), tensor) for tensor in tensors]

    def global_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        # Slices that repeat an index must be summed first.
        return tf.linalg.global_norm([self.dense(tensor) for tensor in tensors])

    def clamped(self, tensors: Sequence[Tensor], bound: float) -> list[Tensor]:
        return [tf.clip_by_value(tensor, -bound, bound) for tensor in tensors]


@contextmanager
def _recording() -> Iterator[Any]:
    with tf.GradientTape(persistent=True) as tape, penalties.collecting(tape):
        yield tape


def _elements(tensor: Tensor) -> Tensor:
    return tensor.values if isinstance(tensor, tf.IndexedSlices) else tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (tf.float32, tf.float64) else tf.cast(tensor, tf.float32)


def _need(tape: Any) -> Any:
    if tape is None:
        raise ValueError(
            "On TensorFlow, gradients need a tape. In a TensorOp, set the class attribute `needs_gradients = True` "
            "and pass tape=state['tape']."
        )
    return tape


FRAMEWORK = TensorFlow()
