"""The base class of searches."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_choice, did_you_mean
from fe._core.files import Location, PathLike, as_path
from fe.search._store import TrialCodec, read_search, write_search
from fe.summary.summary import ValWithError, plain

__all__ = ["Search"]

Trial = dict[str, Any]


class Search:
    """Calls a function with one set of parameters after another, and never twice with the same.

    A subclass defines `_fit(self)`, which calls `evaluate` for each set that it wants tried.

    Args:
        eval_fn: Takes the parameters by name, and returns a number or a dict of results. If it has a parameter
            `search_idx`, that is the trial's number, from 1.
        name: The name of the search, and of its file.

    Attributes:
        best_mode: "min" or "max", if the search has a direction.
        optimize_field: The result to optimize. None means the only one.
    """

    best_mode: str | None = None
    optimize_field: str | None = None

    def __init__(self, eval_fn: Callable[..., Any], name: str = "search") -> None:
        if not callable(eval_fn):
            raise TypeError(f"eval_fn must be a function of the parameters, but got {eval_fn!r}.")
        if not (isinstance(name, str) and name.strip()) or set(name) & set("/\\\0"):
            raise ValueError(f"name is used for a file, so must be text without slashes, but got {name!r}.")
        self.eval_fn, self.name = eval_fn, name
        self._codec = TrialCodec()
        self._trials: dict[str, Trial] = {}
        self._save_dir: PathLike | None = None

    @property
    def search_idx(self) -> int:
        """The number of the latest finished trial, or 0."""
        return max((trial["param"]["search_idx"] for trial in self._trials.values()), default=0)

    def process_results(self, result: Any) -> dict[str, Any]:
        """What `eval_fn` returned, as a dict of plain values. Anything but a dict goes under "value"."""
        if result is None:
            raise TypeError("eval_fn returned None. Return the score, or a dict of results.")
        named = result if isinstance(result, Mapping) else {"value": result}
        values = {str(key): plain(value) for key, value in named.items()}
        return {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}

    def evaluate(self, /, **kwargs: Any) -> dict[str, Any]:
        """The results for these parameters: those of an earlier trial, or else of a new one, which is saved."""
        if "search_idx" in kwargs:
            raise TypeError("search_idx is set by the search. Leave it out of the parameters.")
        key = self._key(kwargs)
        if key in self._trials:
            self._trials[key]["param"].update(kwargs)  # A file holds only the descriptions of objects.
        else:
            params = {**plain_copy(kwargs), "search_idx": self.search_idx + 1}
            try:
                self._trials[key] = {"param": params, **self._try({**kwargs, **self._extras(params["search_idx"])})}
            except Exception as error:
                error.add_note(f"Raised in trial {params['search_idx']} of {self.name!r}, with {kwargs}.")
                raise
            if self._save_dir is not None:
                self.save(self._save_dir)
            ending = " (pruned)" if self._trials[key].get("pruned") else ""
            print(f"FastEstimator-Search: Evaluated {params}, result: {self._trials[key]['result']}{ending}")
        return dict(self._trials[key]["result"])

    def get_best_results(self, best_mode: str | None = None, optimize_field: str | None = None) -> Trial:
        """The best trial, as `{"param": ..., "result": ...}`: the earliest of equals, and never a pruned one or NaN.

        Args:
            best_mode: "min" or "max". By default the search's own.
            optimize_field: The result to compare. By default the search's own, or else the only one.
        """
        if (best_mode := best_mode or self.best_mode) is None:
            raise ValueError("This search has no direction. Pass best_mode='min' or 'max'.")
        check_choice("best_mode", best_mode, ("min", "max"))
        finished = [trial for trial in self.get_search_summary() if not trial.get("pruned")]
        if not finished:
            raise ValueError(f"{self.name!r} has no finished trial. Call fit or load first.")
        scores = np.array([self._score(trial["result"], optimize_field) for trial in finished])
        usable = np.flatnonzero(~np.isnan(scores))
        if not len(usable):
            raise DataError(f"The result of every trial of {self.name!r} is NaN, so none is best.")
        return finished[usable[(np.argmax if best_mode == "max" else np.argmin)(scores[usable])]]

    def get_search_summary(self) -> list[Trial]:
        """Every trial in order, as `{"param": ..., "result": ...}`. One that was stopped also has `"pruned": True`."""
        shown = ("param", "result", "pruned")
        return [plain_copy({part: trial[part] for part in shown if part in trial}) for trial in self._trials.values()]

    def save(self, save_dir: PathLike) -> None:
        """Write the trials to `<name>.json` in this folder. A file that is not a search's is never replaced."""
        if (path := self._path(save_dir)).exists():
            read_search(path)
        settings = {"name": self.name, "best_mode": self.best_mode, "optimize_field": self.optimize_field}
        write_search(path, self._codec.encode({**settings, "trials": list(self._trials.values())}))

    def load(self, load_dir: PathLike, not_exist_ok: bool = False) -> None:
        """Read the trials in this folder. Those that this search has besides are numbered on after them.

        Args:
            load_dir: The folder that `save` or `fit` was given.
            not_exist_ok: Whether it is no error if the folder holds no such search.
        """
        path = self._path(load_dir)
        if not path.exists():
            if not_exist_ok:
                return
            raise FileNotFoundError(f"There is no search at {path}. Check the folder, and the search's name.")
        content, own = read_search(path), self._trials
        self._trials = {self._key(trial["param"]): trial for trial in content["trials"]}
        for key, trial in own.items():
            number = self._trials[key]["param"]["search_idx"] if key in self._trials else self.search_idx + 1
            self._trials[key] = {**trial, "param": {**trial["param"], "search_idx": number}}
        self.best_mode = self.best_mode or content.get("best_mode")
        self.optimize_field = self.optimize_field or content.get("optimize_field")

    def fit(self, save_dir: PathLike | None = None) -> None:
        """Run the search. With `save_dir`, each trial is saved as it ends, and those already there are not repeated."""
        if save_dir is not None:
            self.load(save_dir, not_exist_ok=True)
            if self._trials:
                print(f"FastEstimator-Search: Resuming after {len(self._trials)} trials in {self._path(save_dir)}")
            self.save(save_dir)  # A folder that cannot be written is found before the first trial.
        self._save_dir = save_dir
        try:
            self._fit()
        finally:
            self._save_dir = None

    def _fit(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _fit(self), which calls self.evaluate(...).")

    def _try(self, arguments: Mapping[str, Any]) -> Trial:
        """Run one trial, and return all that is kept of it but its parameters."""
        return {"result": self.process_results(self.eval_fn(**arguments))}

    def _extras(self, search_idx: int) -> dict[str, Any]:
        """What `eval_fn` is given besides the parameters."""
        return {"search_idx": search_idx} if self._takes("search_idx") else {}

    def _takes(self, name: str) -> bool:
        return name in inspect.signature(self.eval_fn).parameters

    def _aim(self, best_mode: str | None, optimize_field: str | None, needed: bool = True) -> None:
        self.best_mode = check_choice("best_mode", best_mode, ("min", "max") if needed else ("min", "max", None))
        self.optimize_field = optimize_field

    def _check_names(self, names: Iterable[str]) -> None:
        """Refuse parameters that `eval_fn` could not be called with."""
        names, extras = list(names), self._extras(0)
        for name in {"search_idx", *extras}.intersection(names):
            raise ValueError(f"{name} is set by the search. Leave it out of the parameters.")
        signature = inspect.signature(self.eval_fn)
        try:
            signature.bind(**dict.fromkeys([*names, *extras]))
        except TypeError as error:
            raise TypeError(f"eval_fn{signature} cannot be called with the parameters {names}: {error}.") from None

    def _score(self, result: Mapping[str, Any], field: str | None = None) -> float:
        field = field or self.optimize_field
        if field is None and len(result) != 1:
            raise ValueError(f"eval_fn gives the results {list(result)}. Name the one to optimize with optimize_field.")
        field = field or next(iter(result))
        if field not in result:
            raise ValueError(
                f"optimize_field is {field!r}, but a trial has {list(result)}.{did_you_mean(field, result)}"
            )
        if (score := as_number(result[field])) is None:
            raise DataError(f"The result {field!r} must be one number to be optimized, but is {result[field]!r}.")
        return score

    def _key(self, params: Mapping[str, Any]) -> str:
        return self._codec.key({name: value for name, value in params.items() if name != "search_idx"})

    def _path(self, folder: PathLike) -> Location:
        return as_path(folder) / f"{self.name}.json"

    def _say_best(self) -> None:
        if self.best_mode:
            best = self.get_best_results()
            print(f"FastEstimator-Search: Finished. Best parameters: {best['param']}, best result: {best['result']}")


def as_number(value: Any) -> float | None:
    """A result as one float, if it is one. None, which `eval_fn` may give for a trial that diverged, is NaN."""
    if isinstance(value, ValWithError):
        value = value.y
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return math.nan if value is None else float(value) if isinstance(value, numbers.Real) else None


def plain_copy(value: Any) -> Any:
    """`value` in new lists, dicts and arrays, so that a change to one does not reach the other. Objects are shared."""
    if type(value) is dict:
        return {key: plain_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain_copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def check_space(params: Any) -> None:
    """Refuse `params` unless it is a dict with names for keys."""
    if not (isinstance(params, Mapping) and params and all(isinstance(name, str) for name in params)):
        raise TypeError(f"params takes a dict of names and their values, as in {{'lr': [0.1, 0.01]}}, not {params!r}.")


def choices_of(name: str, values: Any) -> list[Any]:
    """The values to try for one parameter, as a list."""
    if isinstance(values, np.ndarray) and values.ndim:
        values = values.tolist() if values.ndim == 1 else list(values)
    if isinstance(values, str | bytes | Mapping | np.ndarray) or not isinstance(values, Iterable):
        raise TypeError(f"params[{name!r}] must list the values to try, but is {values!r}. Put one value in a list.")
    listed: Sequence[Any] = sorted(values, key=repr) if isinstance(values, Set) else list(values)
    if not listed:
        raise ValueError(f"params[{name!r}] is empty. List at least one value.")
    return list(listed)
