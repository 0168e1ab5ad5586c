"""Keep the results of ops that always give the same."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import GraphError, check_count
from fe._core.files import PathLike, as_path
from fe._core.part import made_at
from fe._plan.node import Node, opened, reads, sure_writes, walk, writes
from fe._plan.spec import OpSpec
from fe._state.codec import NotPlain, from_bytes, to_bytes
from fe.op.numpyop._block import SampleBlock, merge
from fe.op.numpyop._run import Body, MetaOp, OpContext
from fe.op.numpyop._signature import Memo, Signature, sha
from fe.op.numpyop.meta._files_read import Reading, Stamper
from fe.op.numpyop.meta._stores import DirectoryStore, MemoryStore
from fe.op.numpyop.meta._watched import NotedState, Watched, refuse_random
from fe.op.numpyop.numpyop import NumpyOp

__all__ = ["Cache"]

_MEMORY = 1 << 30


class Cache(MetaOp):
    """Runs ops once for each sample, and reuses their results for as long as nothing that they depend on changes.

    That is the sample's values, the files that the ops read, the ops' code and attributes, and what they read of
    `state`. An op that is random is refused. In infer mode the ops just run.

    Args:
        ops: The ops, usually the first of a Pipeline.
        directory: A folder or a URI, which any number of runs may share. By default the results stay in memory, where
            the loading workers share them.
        max_bytes: The memory to use, 1 GiB by default. The samples that do not fit are computed each time.
    """

    def __init__(
        self, ops: NumpyOp | Sequence[NumpyOp], directory: PathLike | None = None, *, max_bytes: int | None = None
    ) -> None:
        super().__init__(ops)
        if directory is not None and max_bytes is not None:
            raise ValueError("max_bytes bounds a Cache in memory. With a directory, leave it out.")
        for op in walk(self.ops):
            if op.__fe_spec__().draws == "always":
                refuse_random(type(op).__name__, op, "is random")
        self._store = (
            MemoryStore(_MEMORY if max_bytes is None else check_count("max_bytes", max_bytes))
            if directory is None
            else DirectoryStore(as_path(directory, "directory"))
        )
        self._notes = _Notes()

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), inline=True)

    def _route(self, block: SampleBlock, body: Body) -> Iterator[SampleBlock]:
        if body.context.state.get("mode") == "infer":
            yield body.run(block)
        else:
            yield body.kept(lambda: _Lookups(self, body.nodes, body.context.whole))(block, body.context)


class _Notes:
    """What a Cache has learnt of its ops.

    Attributes:
        moved: For each value that the ops changed as they ran, such as a counter or a table that is loaded on first
            use: its hash since, and its hash before. None stands for a value that is not there.
        read_once: The files that they read for their first sample alone.
    """

    def __init__(self) -> None:
        self.moved: dict[str, tuple[str | None, str | None]] = {}
        self.read_once: set[str] = set()

    def undone(self, leaves: Mapping[str, str]) -> dict[str, str]:
        """The hashes of the ops' values, but for the changes that the ops made themselves."""
        earlier = {path: before for path, (since, before) in self.moved.items() if leaves.get(path) == since}
        return {path: text for path, text in {**leaves, **earlier}.items() if text is not None}

    def add(self, before: Mapping[str, str], after: Mapping[str, str]) -> None:
        first = self.undone(before)
        for path in sorted(before.keys() | after.keys()):
            if before.get(path) != after.get(path):
                self.moved[path] = after.get(path), first.get(path)


class _Lookups:
    """A Cache during one epoch, in one process."""

    def __init__(self, cache: Cache, nodes: Sequence[Node[NumpyOp]], whole: bool) -> None:
        self._cache, self._store, self._notes = cache, cache._store, cache._notes
        self._nodes, self._whole = opened(nodes), whole
        self._writes = writes(nodes)
        self._reads = {*reads(nodes), *(set(self._writes) - sure_writes(nodes))}
        self._memo: Memo = {}
        self._watched: tuple[str, list[Watched]] = "", []
        folder = self._store.folder if isinstance(self._store, DirectoryStore) else None
        self._stamper = Stamper(os.path.realpath(folder) if isinstance(folder, Path) else "")

    def __call__(self, block: SampleBlock, run: OpContext) -> SampleBlock:
        leaves = self._leaves()
        ops = sha(sorted(self._notes.undone(leaves).items()), self._whole, _libraries())
        verdicts: dict[tuple[str, str], bool] = {}
        done, computed = [], False
        for sample, position in zip(block.samples(self._reads), block.positions.tolist(), strict=True):
            key = sha(ops, Signature().add(sorted(sample.items())).text())
            entry = self._entry(key)
            names = entry.get("state", [])
            if names:
                entry = self._entry(_under(key, names, run.state))
            if "outputs" in entry and all(self._holds(pair, verdicts) for pair in entry["files"].items()):
                outputs = entry["outputs"]
                run.largest = max(run.largest, sum(getattr(value, "nbytes", 0) for value in outputs.values()))
            else:
                outputs, computed = self._compute(SampleBlock.of_one(sample, position), run, ops, key, names), True
            if outputs is not None:
                done.append(SampleBlock.of_one(outputs, position))
        if computed:
            self._notes.add(leaves, self._leaves())
        return merge(done) if done else block.select(slice(0))

    def _leaves(self) -> dict[str, str]:
        return Signature(self._memo).add_nodes(self._nodes).leaves

    def _entry(self, key: str) -> dict[str, Any]:
        content = self._store.get(bytes.fromhex(key))
        return {} if content is None else from_bytes(content)

    def _holds(self, pair: tuple[str, str], verdicts: dict[tuple[str, str], bool]) -> bool:
        if pair not in verdicts:
            verdicts[pair] = self._stamper.holds(*pair)
        return verdicts[pair]

    def _compute(
        self, block: SampleBlock, run: OpContext, ops: str, key: str, names: list[str]
    ) -> dict[str, Any] | None:
        """Run the ops on a sample, and store its outputs. None if they remove it, or fail on it."""
        if self._watched[0] != ops:
            self._watched = ops, [Watched(node, self._whole, self._memo, self._notes.read_once) for node in self._nodes]
        state, reading = NotedState(run.state), Reading(self._stamper)
        for watched in self._watched[1]:
            if not len(block := watched(block, run, state, reading)):
                return None
        outputs = block.samples(self._writes)[0]
        try:
            content = to_bytes({"outputs": outputs, "files": reading.stamps()})
        except NotPlain as error:
            raise GraphError(
                f"Cache cannot store what its ops wrote to {sorted(outputs)}: {error}. Have them end with arrays, "
                f"numbers or text, and Delete other keys inside the Cache.\n{made_at(self._cache)}"
            ) from None
        if read := sorted({*names, *state.read} - {"_rng"}):
            if read != names:
                self._store.put(bytes.fromhex(key), to_bytes({"state": read}))
            key = _under(key, read, run.state)
        self._store.put(bytes.fromhex(key), content)
        return outputs


def _under(key: str, names: Sequence[str], state: Mapping[str, Any]) -> str:
    """The key of a sample whose ops read these entries of `state`."""
    return sha(key, [(name, state.get(name)) for name in names])


@functools.cache
def _libraries() -> list[str]:
    """The versions of what the built-in ops compute with."""
    import cv2
    import PIL

    return [sys.version, np.__version__, cv2.__version__, PIL.__version__]
