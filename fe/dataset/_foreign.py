"""What other libraries' streams offer: a state of their own, and an order for each epoch."""

from typing import Any


def is_data_loader(stream: Any) -> bool:
    """Whether `stream` is a torch DataLoader, or is made like one."""
    return all(hasattr(stream, name) for name in ("collate_fn", "batch_sampler", "dataset"))


def has_state(stream: Any) -> bool:
    """Whether `stream` has `state_dict` and `load_state_dict`."""
    return all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict"))


def can_resume(stream: Any) -> bool:
    """Whether loading a state of `stream` gives the items that followed it."""
    inner = stream.dataset if is_data_loader(stream) else stream
    return has_state(stream) and not _has_shuffle_buffer(getattr(inner, "_ex_iterable", None))


def _has_shuffle_buffer(step: Any) -> bool:
    """Whether a Hugging Face stream shuffles in a buffer. Its state leaves out the buffer's rows, and so loses them."""
    if step is None:
        return False
    inner = [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return type(step).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def set_epoch(stream: Any, epoch: int) -> None:
    """Call the `set_epoch` of `stream`, and of a DataLoader's samplers and data set, where they have one."""
    holders = [stream]
    if is_data_loader(stream):
        samplers = [getattr(holder, "sampler", None) for holder in (stream, stream.batch_sampler)]
        holders += [stream.batch_sampler, *samplers, stream.dataset]
    for holder in {id(holder): holder for holder in holders}.values():
        if callable(getattr(holder, "set_epoch", None)):
            holder.set_epoch(epoch)


def sampler_of(loader: Any) -> Any:
    """What gives a DataLoader its indices."""
    batches = loader if loader.batch_sampler is None else loader.batch_sampler
    return getattr(batches, "sampler", batches)


def distributed_sampler(stream: Any) -> Any:
    """The sampler of `stream`, if that is a DataLoader with torch's DistributedSampler for several ranks."""
    sampler = sampler_of(stream) if is_data_loader(stream) else None
    is_torchs = getattr(getattr(sampler, "__iter__", None), "__qualname__", "") == "DistributedSampler.__iter__"
    return sampler if is_torchs and sampler.num_replicas > 1 else None  # type: ignore[union-attr]
