"""A `tf.distribute` strategy as a group: one process that takes each step on several devices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from fe._collective import Group, shard_of
from fe._collective.group import Extra, OnReplica
from fe._core.seeds import derive
from fe.backend._framework import Invoke, Values
from fe.backend._handle import ModelHandle
from fe.backend._tensorflow import private
from fe.backend._tensorflow.masks import attached, masks_in


def is_strategy(value: Any) -> bool:
    return isinstance(value, tf.distribute.Strategy)


class Replicas(Group):
    """The step is given whole batches, and gives whole results."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._generators: list[Any] = []
        self.replicas = strategy.num_replicas_in_sync
        if len(strategy.extended.worker_devices) != self.replicas:
            raise ValueError(
                f"This {type(strategy).__name__} has replicas in other processes, but fe drives only those of one. "
                "For several machines, use fe.distribute.Ray."
            )

    def all_reduce(self, tensors: Sequence[Any]) -> list[Any]:
        return list(tf.distribute.get_replica_context().all_reduce("SUM", list(tensors)))

    def once(self, action: Callable[[], None]) -> None:
        # The first replica's `action` is the one that runs, with the tensors that it holds.
        tf.distribute.get_replica_context().merge_call(lambda strategy: action())

    def spread(
        self, step: OnReplica[Extra], add: Callable[[Sequence[Extra], Sequence[int]], Extra]
    ) -> OnReplica[Extra]:
        def run(inputs: Values, samples: Any, invoke: Invoke) -> tuple[Values, Extra]:
            sizes = [tensor.shape[0] for tensor in tf.nest.flatten(inputs) if tensor.shape.rank]
            count = max(sizes, key=sizes.count, default=1)
            if count is None:
                raise TypeError("Replicas need to know the batch size.")  # The step is then traced for this one.
            shards = [shard_of(count, rank, self.replicas) for rank in range(self.replicas)]
            parts = self._strategy.experimental_distribute_values_from_function(
                lambda context: _cut(inputs, shards[context.replica_id_in_sync_group], count)
            )

            @tf.autograph.experimental.do_not_convert
            def on_replica(part: tuple[Any, ...]) -> tuple[Any, Extra]:
                outputs, extra = step(attached(*part[:2]), part[2], invoke)
                return (outputs, masks_in(outputs)), extra

            self._separate_draws()
            results = self._strategy.experimental_local_results(self._strategy.run(on_replica, args=(parts,)))
            counted = [len(shard) for shard in shards if shard]
            given, extras = zip(*results[: len(counted)], strict=True)
            return attached(*tf.nest.map_structure(lambda *values: _join(values, counted), *given)), add(
                extras, counted
            )

        return run

    def _separate_draws(self) -> None:
        """Give each replica's dropout seeds of its own. They follow from the first's, which a checkpoint holds."""
        for generator in self._generators:
            first, *others = self._strategy.experimental_local_results(generator.value)
            for rank, state in enumerate(others, 1):
                state.assign(tf.bitwise.bitwise_xor(first, tf.constant([derive(rank) % 2**31, 0], first.dtype)))

    @contextmanager
    def holding(self, handles: Sequence[ModelHandle]) -> Iterator[None]:
        """During the block, the variables of the models and their optimizers are mirrored.

        They are made again within the strategy's scope, behind the same Keras variables. So the models stay the
        objects that the user's ops and traces hold.
        """
        optimizers = [optimizer for handle in handles for optimizer in handle.optimizers()]  # type: ignore[var-annotated]
        for handle in handles:
            handle.build_optimizers()  # type: ignore[attr-defined]
        owners = [*(handle.model for handle in handles), *optimizers]
        variables = list({id(variable): variable for owner in owners for variable in owner.variables}.values())
        self._generators = [generator for handle in handles for generator in handle.generators()]
        with private.mirrored(self._strategy, variables, optimizers):
            yield


def _cut(inputs: Values, rows: range, count: int) -> tuple[Any, ...]:
    """One replica's rows, their masks and their number. The whole batch stands in for an empty shard."""

    def cut(tensor: Any) -> Any:
        return tensor[rows.start : rows.stop] if rows and tensor.shape.rank and tensor.shape[0] == count else tensor

    return *tf.nest.map_structure(cut, (inputs, masks_in(inputs))), tf.constant(len(rows), tf.float32)


def _join(values: Sequence[Any], counts: Sequence[int]) -> Any:
    """Rows in order, the weighted mean of other floats, and else the first replica's value."""
    if not tf.is_tensor(values[0]):
        return values[0]
    values = [tf.convert_to_tensor(value) for value in values]
    if all(value.shape.rank and value.shape[0] in (count, None) for value, count in zip(values, counts, strict=True)):
        return tf.concat(values, 0)
    if not values[0].dtype.is_floating:
        return values[0]
    return tf.add_n([value * (count / sum(counts)) for value, count in zip(values, counts, strict=True)])
