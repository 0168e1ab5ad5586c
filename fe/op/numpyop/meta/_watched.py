"""Run the ops of a Cache on one sample, and note all that the result depends on."""

import copy
import os
import random
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from fe._core.errors import GraphError
from fe._core.files import as_path, as_text, is_in_store, is_uri
from fe._core.part import is_ours, made_at
from fe._core.seeds import derive
from fe._plan.node import Node, flatten, reads, writes
from fe.op.numpyop._block import SampleBlock
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import OwnGenerator, generators_of
from fe.op.numpyop._run import OpChain, OpContext, user_code
from fe.op.numpyop._signature import Memo, Signature
from fe.op.numpyop.meta._files_read import Reading
from fe.op.numpyop.numpyop import NumpyOp
from fe.op.op import Op

_TRIED_SAMPLES, _RANGE_TRIALS, _FEW_TEXTS = 3, 8, 1000

_MAY_VARY = frozenset(
    {"default_rng", "RandomState", "Random", "SystemRandom", "Generator", "random", "urandom", "secrets", "uuid4"}
    | {"time", "time_ns", "now", "today", "perf_counter", "getpid"}
)
"""Names in an op's code that may mean a source of chance which leaves no trace. Such an op is always run twice."""

_NATIVE_READERS = frozenset(
    {"imread", "imreadmulti", "VideoCapture", "ReadImage", "ImageFileReader", "ImageSeriesReader", "OpenSlide"}
    | {"File", "Dataset", "SoundFile", "soundfile", "sf", "librosa", "torchaudio", "rasterio", "av", "connect"}
    | {
        "read_table",
        "read_parquet",
        "read_feather",
        "read_file",
        "read_image",
        "decode_image",
        "load_file",
        "safe_open",
    }
)
"""Names in an op's code that may mean a library which opens files without Python's knowing."""


def refuse_random(label: str, op: Op, how: str) -> NoReturn:
    raise GraphError(
        f"Cache cannot hold {label}, which {how}: each epoch would get the first one's result. "
        f"Move it, and the ops that follow it, behind the Cache.\n{made_at(op)}"
    )


class NotedState(UserDict[str, Any]):
    """An op's `state`, which notes the entries that are read."""

    def __init__(self, data: Mapping[str, Any], read: set[str] | None = None) -> None:
        self.data, self.read = dict(data), set() if read is None else read

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self.data[key]

    def __or__(self, other: Any) -> "NotedState":  # type: ignore[override]
        return NotedState({**self.data, **other}, self.read)

    def copy(self) -> "NotedState":
        return NotedState(self.data, self.read)


class Watched:
    """One op of a Cache, during one epoch.

    Args:
        node: The op.
        whole: It gets batches.
        memo: The hashes of large values.
        read_once: The files that ops read for their first sample alone, to which more are added.
    """

    def __init__(self, node: Node[NumpyOp], whole: bool, memo: Memo, read_once: set[str]) -> None:
        self._node, self._chain, self._read_once = node, OpChain([node], whole), read_once
        self._reads, self._writes, self._tried = reads([node]), writes([node]), 0
        inner, signature = list(flatten([node])), Signature(memo).add_nodes([node])
        self._is_users = bool(signature.names) or any(not is_ours(type(n.op)) or n.spec.calls_user_code for n in inner)
        self._has_ranges = any(one.spec.draws == "from_ranges" for one in inner)
        self._may_vary = self._has_ranges or bool(signature.names & _MAY_VARY)
        self._is_native = bool(signature.names & _NATIVE_READERS)
        self._generators = list(generators_of(list(user_code([node]).values())).values()) if self._is_users else []
        texts = sorted(t for t in signature.texts if len(signature.texts) < _FEW_TEXTS or "." in t or os.sep in t)
        paths = [os.path.expanduser(text) for text in texts]
        self._files = [f"file:{path}" for path in paths if os.path.isfile(path)]
        stems = {*paths, *map(os.path.dirname, paths)} if self._is_users else set()
        self._folders = sorted(filter(os.path.isdir, stems))
        self._uris = [text.rstrip("/") for text in texts if self._is_users and is_in_store(text)]
        self._files += [f"file:{uri}" for uri in self._uris]
        parents: list[Any] = [getattr(one.op, "parent_path", None) for one in inner]
        self._parents = [
            as_text(parent) for parent in parents if isinstance(parent, str | os.PathLike) or is_uri(parent)
        ]

    def __call__(self, block: SampleBlock, run: OpContext, state: NotedState, reading: Reading) -> SampleBlock:
        """The block of one sample after the op. A sample that it removes, or fails on, is noted in `run`."""
        reading.add(self._named_files(block))
        before = set(reading.opened)
        with reading.watching():
            done = self._run(block, run, state, 0)
        first = self._tried < _TRIED_SAMPLES and (self._is_users or self._has_ranges)
        self._tried += 1
        if first or self._may_vary:
            again = reading.fresh()
            for trial in range(_RANGE_TRIALS if first and self._has_ranges else 1):
                with again.watching():
                    other = self._run(block, run, state, trial + 1)
                if len(done) != len(other) or self._hash(done) != self._hash(other):
                    refuse_random(self._node.label, self._node.op, "gives different results for the same sample")
            self._read_once |= reading.opened - before - again.opened
        reading.add(self._read_once)
        return done

    def _run(self, block: SampleBlock, run: OpContext, state: NotedState, trial: int) -> SampleBlock:
        own = copy.copy(run)
        own.dropped = {} if trial else run.dropped
        block = SampleBlock(dict(block.columns), block.positions)
        if self._is_users:
            own.state, own.key = state, None
            with self._not_drawing():
                done = self._chain(block, own)
        else:
            own.key = derive(run.key or 0, trial)
            done = self._chain(block, own)
        run.largest = own.largest
        return done

    @contextmanager
    def _not_drawing(self) -> Iterator[None]:
        torch = getattr(sys.modules.get("torch"), "default_generator", None)
        others = [*self._generators, *([OwnGenerator(torch)] if torch else [])]

        def states() -> object:
            _, words, *place = np.random.get_state()
            return random.getstate(), np.asarray(words).tobytes(), place, [one.digest() for one in others]

        with seeding(self._generators):
            before = states()
            yield
            if states() != before:
                refuse_random(self._node.label, self._node.op, "draws random numbers")

    def _hash(self, block: SampleBlock) -> str:
        return Signature().add(block.samples(self._writes)).text()

    def _named_files(self, block: SampleBlock) -> Iterator[str]:
        """The files that the op's settings and inputs name, or would if there were such files."""
        yield from self._files
        if not (self._is_users or self._parents):
            return
        texts = Signature().add([_decoded(value) for value in block.samples(self._reads)[0].values()]).texts
        for text in sorted(texts):
            for parent in self._parents:
                yield f"file:{_joined(parent, text)}"
            if self._is_users and is_in_store(text):
                yield f"file:{text}"
            elif self._is_users and not is_uri(text):
                yield from (f"file:{uri}/{text.lstrip('/')}" for uri in self._uris)
                for folder in ["", *self._folders]:
                    yield f"file:{(path := os.path.join(folder, text))}"
                    if self._is_native and os.path.exists(path):
                        yield f"tree:{path if os.path.isdir(path) else os.path.dirname(path) or os.curdir}"
        if self._is_native:
            yield from (f"tree:{folder}" for folder in self._folders)


def _decoded(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, bytes) and len(value) < 1024 else value


def _joined(parent: str, name: str) -> str:
    if is_uri(name) or os.path.isabs(name):
        return name if not is_uri(name) else as_text(as_path(name))
    return as_text(as_path(parent) / name) if is_uri(parent) else os.path.join(parent, name)
