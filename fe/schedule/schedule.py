"""Schedulers vary a data set, batch size, op, optimizer or trace by epoch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from fe._core.errors import check_count
from fe._core.part import Described

__all__ = ["EpochScheduler", "RepeatScheduler", "Scheduler"]

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Scheduler(Described, Generic[T_co]):
    """A value that depends on the epoch. None means absent."""

    def get_current_value(self, epoch: int) -> T_co | None:
        """The value for `epoch`, counted from 1."""
        raise NotImplementedError(f"{type(self).__name__} must define get_current_value(epoch).")

    def get_all_values(self) -> list[T_co | None]:
        """Every value that `get_current_value` can return."""
        raise NotImplementedError(f"{type(self).__name__} must define get_all_values().")


Scheduled: TypeAlias = T | Scheduler[T | Sequence[T]] | None
"""An item of a list of ops, slicers or traces."""

OneOrMany: TypeAlias = Scheduled[T] | Iterable[Scheduled[T]]
"""An argument that takes such a list, or one item by itself."""


class EpochScheduler(Scheduler[T]):
    """Each value holds from its epoch until the next one listed. Before the first there is none.

    Args:
        epoch_dict: Values by first epoch, such as `{1: 32, 5: 64}`.
    """

    def __init__(self, epoch_dict: Mapping[int, T | None]) -> None:
        if not isinstance(epoch_dict, Mapping) or not epoch_dict:
            raise TypeError(f"EpochScheduler takes a dict such as {{1: first, 5: second}}, but got {epoch_dict!r}.")
        self.epoch_dict = {check_count("An EpochScheduler's epoch", key): value for key, value in epoch_dict.items()}

    def get_current_value(self, epoch: int) -> T | None:
        return self.epoch_dict.get(max((key for key in self.epoch_dict if key <= epoch), default=0))

    def get_all_values(self) -> list[T | None]:
        return list(self.epoch_dict.values())


class RepeatScheduler(Scheduler[T]):
    """One value per epoch, starting again after the last.

    Args:
        repeat_list: Two or more values.
    """

    def __init__(self, repeat_list: Sequence[T | None]) -> None:
        if not isinstance(repeat_list, list | tuple):
            raise TypeError(f"RepeatScheduler takes a list, but got {repeat_list!r}.")
        if len(repeat_list) < 2:
            raise ValueError("RepeatScheduler needs at least 2 values. Pass a value that never changes by itself.")
        self.repeat_list = list(repeat_list)

    def get_current_value(self, epoch: int) -> T | None:
        return self.repeat_list[(epoch - 1) % len(self.repeat_list)]

    def get_all_values(self) -> list[T | None]:
        return list(self.repeat_list)


class _Mapped(Scheduler[T]):
    """A scheduler whose values were each converted once."""

    def __init__(self, source: Scheduler[Any], convert: Callable[[Any], T]) -> None:
        self._source = source
        self._pairs = [(value, convert(value)) for value in all_values([source])]

    def get_current_value(self, epoch: int) -> T | None:
        current = current_value(self._source, epoch)
        if current is None:
            return None
        for same in (lambda value: value is current, lambda value: value == current):
            for value, converted in self._pairs:
                if same(value):
                    return converted
        raise ValueError(f"{type(self._source).__name__} gave {current!r}, which its get_all_values() does not list.")

    def get_all_values(self) -> list[T | None]:
        return [converted for _, converted in self._pairs]


def map_values(convert: Callable[[Any], T], item: Any) -> Scheduler[T] | T | None:
    """Apply `convert` to a value, or once to each distinct value of a scheduler. None stays None."""
    if isinstance(item, Scheduler):
        return _Mapped(item, convert)
    return None if item is None else convert(item)


def current_value(item: Any, epoch: int) -> Any:
    """`item` itself, or its value for `epoch` if it is a scheduler."""
    while isinstance(item, Scheduler):
        item = item.get_current_value(epoch)
    return item


def current_values(items: Iterable[Any], epoch: int) -> list[Any]:
    """The items that are present in `epoch`. A scheduler in a list of ops or traces may give a list of them."""
    found = []
    for item in items:
        value = current_value(item, epoch)
        if isinstance(value, list | tuple):
            found += current_values(value, epoch)
        elif value is not None:
            found.append(value)
    return found


def all_values(items: Iterable[Any]) -> list[Any]:
    """Every item that is present in some epoch, once each."""
    found = []
    for item in items:
        if isinstance(item, Scheduler):
            found += all_values(item.get_all_values())
        elif isinstance(item, list | tuple):
            found += all_values(item)
        elif item is not None:
            found.append(item)
    return list({id(item): item for item in found}.values())
