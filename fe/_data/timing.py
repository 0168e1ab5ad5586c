"""Measure a Pipeline."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable

from fe._core.modes import Phase
from fe._core.nest import get_batch_size
from fe._data.loader import Loader

_REST = "fetching and batching"


def benchmark(open_loader: Callable[..., Loader], phase: Phase, steps: int, interval: int, detailed: bool) -> None:
    """Print the speed of up to `steps` batches, and then the cost of each op."""
    with open_loader(first=steps) as loader:
        batches, step, since = iter(loader), 0, time.perf_counter()
        while sizes := [get_batch_size(batch) for batch in itertools.islice(batches, interval)]:
            step, seconds = step + len(sizes), time.perf_counter() - since
            print(
                f"FastEstimator-Benchmark ({phase}): step: {step}; steps/sec: {len(sizes) / seconds:.2f}; "
                f"samples/sec: {sum(sizes) / seconds:.0f};"
            )
            since = time.perf_counter()
    if detailed:
        with open_loader(first=min(steps, interval), in_process=True) as loader:
            _print_costs(*op_costs(loader))


def op_costs(loader: Loader) -> tuple[dict[str, float], int]:
    """Use up a loader that runs in this process. Returns the seconds spent in each op, and the number of samples."""
    seconds: dict[str, float] = defaultdict(float)
    running, since = _REST, time.perf_counter()

    def watch(label: str, position: int) -> None:
        nonlocal running, since
        now = time.perf_counter()
        seconds[running] += now - since
        running, since = label or _REST, now

    loader._job.watch = watch
    samples = sum(get_batch_size(batch) for batch in loader)
    watch("", -1)
    return seconds, samples


def _print_costs(seconds: dict[str, float], samples: int) -> None:
    width, total = max(map(len, seconds)), sum(seconds.values())
    print(f"{'Cost in one process':<{width}}  {'us/sample':>10}  {'share':>6}")
    for label, spent in seconds.items():
        print(f"{label:<{width}}  {1e6 * spent / samples:>10.1f}  {spent / total:>6.1%}")
