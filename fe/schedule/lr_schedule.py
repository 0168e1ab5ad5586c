"""Learning rates as functions of time."""

import math


def cosine_decay(
    time: int,
    cycle_length: int,
    init_lr: float,
    min_lr: float = 1e-6,
    start: int = 1,
    cycle_multiplier: float = 1,
    warmup: bool = False,
) -> float:
    """Half a cosine from `init_lr` down to `min_lr`, which then starts again.

    A cycle's first step is already below `init_lr`, and its last is exactly `min_lr`.

    Args:
        time: The step or epoch, from 1.
        cycle_length: The length of the first cycle, in the unit of `time`.
        init_lr: The rate at the top of a cycle.
        min_lr: The rate at the bottom.
        start: The time at which the decay begins.
        cycle_multiplier: How many times longer each cycle is than the one before.
        warmup: Before `start`, rise in a line to `init_lr` instead of holding it.
    """
    if cycle_length <= 0:
        raise ValueError(f"cycle_length must be positive, but got {cycle_length}.")
    if cycle_multiplier < 1:
        raise ValueError(f"cycle_multiplier must be at least 1, but got {cycle_multiplier}.")
    if time < start:
        return init_lr * time / start if warmup else init_lr
    position: float = time - start + 1
    length: float = cycle_length
    if cycle_multiplier == 1:
        position = position % length or length
    while position > length:
        position, length = position - length, length * cycle_multiplier
    return min_lr + (init_lr - min_lr) * (1 + math.cos(math.pi * position / length)) / 2


def linear_decay(time: int, total: int, init_lr: float, min_lr: float = 0.0, warmup: int = 0) -> float:
    """A line up to `init_lr`, and then a line down to `min_lr`, where it stays.

    The rate is `init_lr` at the time `warmup`, and `min_lr` from `total` on. As in `cosine_decay`, the first step of
    the decay is already below `init_lr`.

    Args:
        time: The step, update or epoch, from 1.
        total: The time at which the decay ends. It includes the warm-up.
        init_lr: The rate at the top.
        min_lr: The rate at the end.
        warmup: The length of the rise, in the unit of `time`.
    """
    if isinstance(warmup, bool) or not 0 <= warmup < total or warmup % 1:
        raise ValueError(f"warmup is a whole number of steps, from 0 to below total={total}, but got {warmup!r}.")
    if time <= warmup and warmup:
        return init_lr * time / warmup
    return min_lr + (init_lr - min_lr) * max(total - time, 0) / (total - warmup)
