"""Turn a Pipeline's plan into batches: sampling, fetching, batching and workers."""

from fe._data.job import run_on_batch
from fe._data.loader import Loader

__all__ = ["Loader", "run_on_batch"]
