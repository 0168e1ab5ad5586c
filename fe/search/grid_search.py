"""Try every combination."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fe.search.search import Search, check_space, choices_of, plain_copy


class GridSearch(Search):
    """Tries every combination of the values. The last parameter changes fastest.

    Args:
        eval_fn: As for `Search`.
        params: The values to try, by parameter. They may be any objects.
        best_mode: "min" or "max". None leaves that to `get_best_results`.
        optimize_field: The result to optimize. None means the only one.
        name: The name of the search, and of its file.
    """

    def __init__(
        self,
        eval_fn: Callable[..., Any],
        params: Mapping[str, Iterable[Any]],
        best_mode: str | None = None,
        optimize_field: str | None = None,
        name: str = "grid_search",
    ) -> None:
        super().__init__(eval_fn, name)
        check_space(params)
        self.params = {key: choices_of(key, values) for key, values in params.items()}
        self._aim(best_mode, optimize_field, needed=False)
        self._check_names(self.params)
        self._codec.encode(self.params)  # Objects are named before a trial can change them.

    def _fit(self) -> None:
        for values in itertools.product(*self.params.values()):
            result = self.evaluate(**plain_copy(dict(zip(self.params, values, strict=True))))
            if self.best_mode:
                self._score(result)  # A wrong optimize_field shows after the first trial, not the last.
        self._say_best()
