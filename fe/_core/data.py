"""The mapping that traces read and write."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from fe._core.errors import did_you_mean


class Data(MutableMapping[str, Any]):
    """What a trace's hook receives: the values of a batch, and whatever earlier traces wrote during the same event.

    Args:
        batch_data: The batch's values. Writing to the Data does not change this mapping.
    """

    def __init__(self, batch_data: Mapping[str, Any] | None = None) -> None:
        self._batch = {} if batch_data is None else batch_data
        self._written: dict[str, Any] = {}
        self._logs: dict[str, Any] = {}
        self._per_instance: dict[str, Any] = {}

    def write_with_log(self, key: str, value: Any) -> None:
        """Pass `value` to later traces, and record it in the history and the log."""
        self._written[key] = self._logs[key] = value

    def write_without_log(self, key: str, value: Any) -> None:
        """Pass `value` to later traces only."""
        self._written[key] = value

    def write_per_instance_log(self, key: str, value: Any) -> None:
        """Record one value for each sample of the batch, for traces such as CSVLogger."""
        self._per_instance[key] = value

    def read_logs(self) -> dict[str, Any]:
        """What was written with `write_with_log`."""
        return self._logs

    def read_written(self) -> dict[str, Any]:
        """What traces have written, with a log or without."""
        return self._written

    def read_per_instance_logs(self) -> dict[str, Any]:
        """What was written with `write_per_instance_log`."""
        return self._per_instance

    def __getitem__(self, key: str) -> Any:
        for source in (self._written, self._batch, self._per_instance):
            if key in source:
                return source[key]
        raise KeyError(
            f"{key!r} is not in the data, which holds {sorted(self)}.{did_you_mean(key, self)} "
            "A trace is given the keys that it lists in `inputs`."
        )

    def __contains__(self, key: object) -> bool:
        return key in self._written or key in self._batch or key in self._per_instance

    def __setitem__(self, key: str, value: Any) -> None:
        self.write_with_log(key, value)

    def __delitem__(self, key: str) -> None:
        del self._written[key]
        self._logs.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._batch, *self._written]))

    def __len__(self) -> int:
        return len({*self._batch, *self._written})

    def __repr__(self) -> str:
        return f"Data({dict(self)!r})"
