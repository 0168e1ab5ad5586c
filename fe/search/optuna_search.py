"""Let Optuna choose the trials, and stop the bad ones early."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fe._core.data import Data
from fe._core.errors import check_count
from fe._core.imports import require
from fe._core.seeds import derive, fresh_seed, get_seed
from fe.backend._dispatch import to_number
from fe.search.search import Search, Trial, check_space, choices_of, plain_copy
from fe.trace.adapt._monitor import Monitor
from fe.trace.trace import say

_PRUNED = "pruned"
_MODELLED_DRAWS, _ALL_DRAWS = 5, 5000
"""A draw that was tried already is drawn again: at first by the model, which may insist, and then at random."""


class OptunaSearch(Search):
    """Draws each trial where the earlier ones did well, with Optuna's TPE sampler. It needs the extra `optuna`.

    Args:
        eval_fn: As for `Search`. If it has a parameter `trial`, that is Optuna's, to pass to `PruneTrial`.
        params: For each parameter, a list of values, which may be any objects, or one of `optuna.distributions`.
        n_trials: How many trials to have in all, counting resumed and pruned ones. Fewer, if there are no more to try.
        best_mode: "min" or "max".
        optimize_field: The result to optimize. None means the only one.
        name: The name of the search, and of its file.
        pruner: One of `optuna.pruners`. By default a trial is pruned when it is worse than the median of the finished
            ones at that epoch, once there are five of those.
        seed: Makes the draws repeatable, across a resume too. By default that of `enable_deterministic`, if any.
    """

    def __init__(
        self,
        eval_fn: Callable[..., Any],
        params: Mapping[str, Any],
        n_trials: int,
        best_mode: str,
        optimize_field: str | None = None,
        name: str = "optuna_search",
        *,
        pruner: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(eval_fn, name)
        optuna = _optuna()
        check_space(params)
        self._choices: dict[str, list[Any]] = {}
        self._space: dict[str, Any] = {}
        for key, values in params.items():
            if isinstance(values, optuna.distributions.CategoricalDistribution):
                values = values.choices
            if not isinstance(values, optuna.distributions.BaseDistribution):
                # Optuna stores only numbers and text, so it chooses among the values' keys.
                by_key = {self._codec.key(value): value for value in choices_of(key, values)}
                self._choices[key], values = (
                    list(by_key.values()),
                    optuna.distributions.CategoricalDistribution([*by_key]),
                )
            self._space[key] = values
        if not isinstance(pruner, optuna.pruners.BasePruner | None):
            raise TypeError(f"pruner takes an instance of one of optuna.pruners, but got {pruner!r}.")
        self.n_trials, self._pruner = check_count("n_trials", n_trials), pruner
        seed = get_seed() if seed is None else check_count("seed", seed, minimum=0)
        self._seed = fresh_seed() if seed is None else seed
        self._asked: Any = None
        self._aim(best_mode, optimize_field)
        self._check_names(params)

    def _fit(self) -> None:
        while len(self._trials) < self.n_trials:
            with _quiet():
                self._asked = self._ask()
            if self._asked is None:
                print("FastEstimator-Search: Every combination has been tried.")
                break
            try:
                self.evaluate(**plain_copy(self._values(self._asked)))
            finally:
                self._asked = None
        if not all(trial.get(_PRUNED) for trial in self._trials.values()):
            self._say_best()

    def _ask(self) -> Any:
        """A new trial, or None if none is left. It depends on the seed and the stored trials alone."""
        optuna = _optuna()
        direction = "maximize" if self.best_mode == "max" else "minimize"
        study = optuna.create_study(study_name=self.name, direction=direction, pruner=self._pruner)
        known = [frozen for frozen in map(self._frozen, self._trials.values()) if frozen]
        if len(known) >= math.prod(map(_size, self._space.values())):
            return None
        study.add_trials(known)
        for draw in range(_ALL_DRAWS):
            sampler = optuna.samplers.TPESampler if draw < _MODELLED_DRAWS else optuna.samplers.RandomSampler
            study.sampler = sampler(seed=derive(self._seed, len(self._trials), draw) % 2**32)
            asked = study.ask(self._space)
            if self._key(self._values(asked)) not in self._trials:
                return asked
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
        return None

    def _values(self, asked: Any) -> dict[str, Any]:
        drawn = {name: asked.params[name] for name in self._space}
        return drawn | {name: own[self._space[name].choices.index(drawn[name])] for name, own in self._choices.items()}

    def _frozen(self, trial: Trial) -> Any:
        """A stored trial as Optuna holds it. None if it lies outside the present space."""
        optuna = _optuna()
        states = optuna.trial.TrialState
        score = None if trial.get(_PRUNED) else self._score(trial["result"])
        if score is not None and math.isnan(score):  # Optuna would ignore it, rather than learn to keep away.
            score = -math.inf if self.best_mode == "max" else math.inf
        given = {name: value for name, value in trial["param"].items() if name != "search_idx"}
        try:
            return optuna.trial.create_trial(
                state=states.PRUNED if score is None else states.COMPLETE,
                value=score,
                params=given | {name: self._codec.key(given[name]) for name in self._choices},
                distributions=self._space,
                intermediate_values=dict(trial.get("reported", ())),
                system_attrs=trial.get("rungs", {}),
            )
        except (KeyError, ValueError):
            return None

    def _extras(self, search_idx: int) -> dict[str, Any]:
        trial = {"trial": self._asked or _optuna().trial.FixedTrial({})} if self._takes("trial") else {}
        return super()._extras(search_idx) | trial

    def _try(self, arguments: Mapping[str, Any]) -> Trial:
        try:
            kept = super()._try(arguments)
        except _optuna().TrialPruned:
            kept = {"result": {}, _PRUNED: True}
        if self._asked is not None:
            frozen = self._asked.study.get_trials(deepcopy=False)[self._asked.number]
            kept["reported"] = [list(pair) for pair in frozen.intermediate_values.items()]
            # Successive halving and Hyperband note there what each trial scored at each rung.
            kept["rungs"] = {key: value for key, value in frozen.system_attrs.items() if isinstance(value, float)}
            if frozen.user_attrs.get(_PRUNED):
                kept[_PRUNED] = True
        return kept


class PruneTrial(Monitor):
    """Reports a result to the search after each epoch, and stops the training if the trial is not promising.

    `fit` then returns as it does after EarlyStopping, and the search marks the trial as pruned.

    Args:
        trial: What `OptunaSearch` passed to `eval_fn` as `trial`.
        monitor: The key to report. "loss" means the Network's only loss. It need not be what the search optimizes.
        compare: Which way `monitor` improves, "min" or "max". None takes it from the trace that writes it, or its name.
        mode: Whose results to report: "eval" or "train".
    """

    def __init__(self, trial: Any, monitor: str = "loss", compare: str | None = None, mode: str = "eval") -> None:
        if not isinstance(trial, _optuna().trial.BaseTrial):
            raise TypeError(f"PruneTrial needs the trial, but got {trial!r}. Give eval_fn a parameter called trial.")
        super().__init__(monitor, compare, ("monitor", "compare"), mode)
        if self.mode not in ({"train"}, {"eval"}):
            raise ValueError(f"PruneTrial reports the results of one mode, 'eval' or 'train', but got {mode!r}.")
        self._trial = trial

    def on_epoch_end(self, data: Data) -> None:
        self._improved(data)
        value, study = float(to_number(data[self._key]).item()), getattr(self._trial, "study", None)
        agrees = study is None or study.direction.name.lower().startswith(self._facing)
        self._trial.report(value if agrees else -value, self.system.epoch_idx)
        # After the last epoch there is no time left to save.
        if self._trial.should_prune() and self.system.engine.plan.trains_on(self.system.engine.progress):
            self._trial.set_user_attr(_PRUNED, True)
            self.system.stop_training = True
            say(self, f"{self._key!r} is {value:.6g}, behind other trials. Stopping at epoch {self.system.epoch_idx}.")


def _optuna() -> Any:
    return require("optuna", "optuna", "OptunaSearch")


@contextmanager
def _quiet() -> Iterator[None]:
    """Optuna announces each study, and here each trial has one."""
    logging = _optuna().logging
    level = logging.get_verbosity()
    logging.set_verbosity(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _size(distribution: Any) -> float:
    if hasattr(distribution, "choices"):
        return len(distribution.choices)
    if distribution.step:
        return round((distribution.high - distribution.low) / distribution.step) + 1
    return 1 if distribution.single() else math.inf
