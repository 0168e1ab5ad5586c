"""The short last batch of an epoch."""

from fe._data.loader import Loader
from fe._data.readers import IndexFeed
from fe.dataset._composed import filters_in


def seek_short_batch(loader: Loader) -> int:
    """Move an unread loader to its last batch, and return that batch's size. 0 unless it is sure to be a short one."""
    feed, plan = loader._feed, loader._plan
    if not isinstance(feed, IndexFeed) or loader.request.steps is not None or feed.size is None:
        return 0
    full, size = divmod(feed.size, feed.stride)
    filters = [*plan.ops.filters, *filters_in(feed.datasets[0])]
    refilled = loader._phase.mode == "train" and all(op.replacement for op in filters)
    if not (full and size and loader.steps == full + 1) or (filters and not refilled):
        return 0
    start = feed.size - size
    loader.load_state_dict({**loader.state_dict(), "position": start, "spent": start, "step": full})
    return size
