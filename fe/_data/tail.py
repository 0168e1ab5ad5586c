"""The short last batch of an epoch."""

from fe._data.loader import Loader
from fe._data.readers import IndexedReader
from fe.dataset._composed import filters_in


def seek_short_batch(loader: Loader) -> int:
    """Move an unread loader to its last batch, and return that batch's size. 0 unless it is sure to be a short one."""
    reader, plan = loader._reader, loader._plan
    if not isinstance(reader, IndexedReader) or loader.request.steps is not None or reader.size is None:
        return 0
    full, size = divmod(reader.size, reader.stride)
    filters = [*plan.ops.filters, *filters_in(reader.datasets[0])]
    refilled = loader._phase.mode == "train" and all(op.replacement for op in filters)
    if not (full and size and loader.steps == full + 1) or plan.ops.options.bucket_by or (filters and not refilled):
        return 0
    start = reader.size - size
    place = {"position": start}
    loader.load_state_dict({**loader.state_dict(), **place, "spent": start, "step": full, "reader": place})
    return size
