"""Tensors that the workers store together through `torch.distributed.checkpoint`, as safetensors and a JSON index."""

import collections
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty
from torch.futures import Future

from fe.backend._dispatch import get_framework
from fe.backend._framework import Tensor

Index = dict[str, Any]
"""Under "tensors", each one's dtype, shape and chunks. Under "sha256", that of each file."""

Plan = TypeVar("Plan")
WriteFile = Callable[[str, Callable[[Path], None]], str]
OpenFile = Callable[[str], AbstractContextManager[Path]]


def staged(tensor: Tensor) -> Tensor:
    """A copy on the host, which a thread can write while the training goes on."""
    return tensor.detach().to("cpu", copy=True)


def save(tensors: Mapping[str, Tensor], write: WriteFile, channel: Any) -> Index:
    """Write this worker's file. A tensor that all have is written by one. Only rank 0 gets the index."""
    writer = _Writer(write, dist.get_rank(channel))
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=channel)
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
    return writer.index


def load(index: Index, sharded: set[str], names: set[str], open_file: OpenFile) -> dict[str, Tensor]:
    """The tensors `names`. Of those in `sharded`, this worker reads only its shard, for any number of workers."""
    mesh = init_device_mesh(get_framework("torch").device.type, (dist.get_world_size(),)) if sharded else None
    tensors = {}
    for name in names:
        shape, dtype = index["tensors"][name]["shape"], getattr(torch, index["tensors"][name]["dtype"])
        is_shard = name in sharded and shape
        tensors[name] = (
            empty(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])
            if is_shard
            else torch.empty(shape, dtype=dtype)
        )
    try:
        dcp.load(tensors, storage_reader=_Reader(index, open_file), no_dist=True)
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
    return tensors


def _key(name: str, offsets: Any) -> str:
    return f"{name}@{','.join(map(str, offsets))}"


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _Unplanned:
    """What a writer or a reader that leaves the plans as they are has in common."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def prepare_local_plan(self, plan: Plan) -> Plan:
        return plan

    def prepare_global_plan(self, plans: list[Plan]) -> list[Plan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_Unplanned, dcp.StorageWriter):
    def __init__(self, write: WriteFile, rank: int) -> None:
        self._write, self._file = write, f"part-{rank:05}.safetensors"
        self.index: Index = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        chunks = {_key(item.index.fqn, item.index.offset): planner.resolve_data(item) for item in plan.items}
        chunks = {key: chunk.contiguous() for key, chunk in chunks.items() if chunk.numel()}
        digest = self._write(self._file, lambda path: save_file(chunks, path)) if plan.items else ""
        return _done([WriteResult(item.index, 0, (self._file, digest)) for item in plan.items])

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        written = [result for own in results for result in own]
        files = {_key(result.index.fqn, result.index.offset): result.storage_data[0] for result in written}
        tensors = {
            name: {
                "dtype": str(about.properties.dtype).removeprefix("torch."),
                "shape": list(about.size),
                "chunks": [
                    {
                        "offsets": list(chunk.offsets),
                        "sizes": list(chunk.sizes),
                        "file": files[_key(name, chunk.offsets)],
                    }
                    for chunk in about.chunks
                    if chunk.sizes.numel()
                ],
            }
            for name, about in metadata.state_dict_metadata.items()
        }
        self.index = {"tensors": tensors, "sha256": dict(result.storage_data for result in written)}


class _Reader(_Unplanned, dcp.StorageReader):
    def __init__(self, index: Index, open_file: OpenFile) -> None:
        self._tensors, self._open = index["tensors"], open_file

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None: ...

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def about(entry: Mapping[str, Any]) -> dcp.TensorStorageMetadata:
            chunks = [ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]]
            properties = TensorProperties(getattr(torch, entry["dtype"]))
            return dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)

        return dcp.Metadata({name: about(entry) for name, entry in self._tensors.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        files = {_key(name, c["offsets"]): c["file"] for name, entry in self._tensors.items() for c in entry["chunks"]}
        wanted = collections.defaultdict(list)
        for item in plan.items:
            key = _key(item.storage_index.fqn, item.storage_index.offset)
            wanted[files[key]].append((key, item))
        for file, items in wanted.items():
            with self._open(file) as path, safe_open(path, "pt") as stored:
                for key, item in items:
                    part = tuple(slice(at, at + n) for at, n in zip(item.storage_offsets, item.lengths, strict=True))
                    target = planner.resolve_tensor(item).detach()
                    planner.commit_tensor(item, target.copy_(stored.get_tensor(key)[part]))
        return _done(None)
