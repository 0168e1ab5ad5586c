"""TensorFlow's collective ops behind the group protocol. Variables stay plain, so any step works as it does alone."""

import socket
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from fe._collective.processes import Processes, buckets
from fe._collective.watch import Counts
from fe._core.seeds import derive

_GROUP_KEYS = {"CPU": 7001, "GPU": 7002}
_LOSSES = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class TensorFlowGroup(Processes):
    """Make it before TensorFlow has run any op in this process.

    Args:
        rank: This process's number.
        addresses: The `host:port` of each process.
    """

    def __init__(self, rank: int, addresses: Sequence[str]) -> None:
        self.rank = rank
        self.size = self.replicas = len(addresses)
        self._device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": list(addresses)}),
            task_type="worker",
            task_id=rank,
            num_accelerators={"GPU": int(self._device == "GPU")},
            rpc_layer="grpc",
        )
        # It only connects the processes: its scope is never entered.
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(cluster)
        # A graph runs the ops that share a resource in the order in which they were traced. These also count the sums.
        self._messages = 0
        self._tokens = {}
        for device in {"CPU", self._device}:
            with self._on(device):
                self._tokens[device] = tf.Variable(0, dtype=tf.int64, trainable=False)

    @classmethod
    def meeting(cls, rank: int, size: int, host: str, meet: Callable[[Any], list[Any]]) -> Self:
        """Form a group of processes that can `meet`, which gives each the values of all."""
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
            holder.bind((host, 0))
            addresses = meet(f"{f'[{host}]' if ':' in host else host}:{holder.getsockname()[1]}")
        return cls(rank, addresses)

    def close(self) -> None:
        """The server lasts as long as the process, so the others need an `interrupt`."""

    def leave(self, failed: bool) -> None:
        """As `close`."""

    def entered(self) -> Counts:
        """How many collectives this process has entered. It may be asked from another thread."""
        return {"sums": int(self._tokens[self._device].numpy()), "messages": self._messages}

    def interrupt(self) -> None:
        context.context().abort_collective_ops(tf.errors.UNAVAILABLE, "Another worker has died or raised.")

    def is_loss(self, error: BaseException) -> bool:
        return isinstance(error, _LOSSES) or (isinstance(error, tf.errors.OpError) and "Collective" in error.message)

    def all_reduce(self, tensors: Sequence[Any]) -> list[Any]:
        totals: list[Any] = [None] * len(tensors)
        sizes = [tensor.shape.num_elements() for tensor in tensors]
        lengths = [size * tensor.dtype.size for size, tensor in zip(sizes, tensors, strict=True)]
        with self._on(self._device):
            self._tokens[self._device].assign_add(1, read_value=False)
            for bucket in buckets([tensor.dtype for tensor in tensors], lengths):
                flat = tf.concat([tf.reshape(tensors[index], [-1]) for index in bucket], 0)
                total = tf.raw_ops.CollectiveReduceV2(
                    input=flat,
                    merge_op="Add",
                    final_op="Id",
                    ordering_token=[self._tokens[self._device].handle],
                    **self._keys("sum", flat, self._device),
                )
                for index, part in zip(bucket, tf.split(total, [sizes[i] for i in bucket]), strict=True):
                    totals[index] = tf.reshape(part, tensors[index].shape)
        return totals

    def _gather_bytes(self, own: np.ndarray) -> Sequence[np.ndarray]:
        self._messages += 1
        with self._on("CPU"):
            words = tf.constant(own.view(np.int64))  # There are no kernels for bytes.
            joined = tf.raw_ops.CollectiveGatherV2(
                input=words, ordering_token=[self._tokens["CPU"].handle], **self._keys("gather", words, "CPU")
            )
        return np.split(joined.numpy().view(np.uint8), self.size)

    def _broadcast_bytes(self, own: np.ndarray) -> np.ndarray:
        self._messages += 1
        with self._on("CPU"):
            words = tf.constant(own.view(np.int64))
            keys = self._keys("broadcast", words, "CPU")
            if self.rank:
                words = tf.raw_ops.CollectiveBcastRecvV2(shape=words.shape, T=tf.int64, **keys)
            else:
                tf.raw_ops.CollectiveBcastSendV2(input=words, **keys)
        return words.numpy().view(np.uint8)

    def _on(self, device: str) -> Any:
        return tf.device(f"/job:worker/replica:0/task:{self.rank}/device:{device}:0")

    def _keys(self, kind: str, tensor: Any, device: str) -> dict[str, int]:
        """Workers trace at different times, so a collective is named by what it carries and not by a count."""
        instance = (1 << 30) + derive(kind, tensor.dtype.name, tensor.shape[0]) % (1 << 30)
        return {"group_size": self.size, "group_key": _GROUP_KEYS[device], "instance_key": instance}
