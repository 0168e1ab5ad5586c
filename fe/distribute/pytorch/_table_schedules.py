"""torch's learning-rate schedulers as a trace."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fe._core.data import Data
from fe._core.keys import to_list
from fe.distribute._tables.columns import LOSS
from fe.distribute.pytorch._table_models import bare, optimizers_of
from fe.trace import Trace


class Schedules(Trace):
    """Makes the schedulers where the optimizers are, steps them, and carries their state from one run to the next.

    Args:
        creator: The user's `lr_scheduler_creator`.
        models: The built models.
        config: The creator's second argument.
        frequency: "batch", "epoch", or anything else for never.
        saved: The state at the end of the last run, if there was one.
    """

    every_worker = True

    def __init__(
        self, creator: Callable[..., Any], models: Sequence[Any], config: Any, frequency: str | None, saved: Any
    ) -> None:
        super().__init__(inputs=LOSS)
        self._creator, self._models, self._config, self._frequency = creator, list(models), config, frequency
        self.saved = saved
        self._live: list[Any] = []

    def on_begin(self, data: Data) -> None:
        optimizers = optimizers_of(self._models)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        before = [{name: copy.copy(value) for name, value in group.items() if name != "params"} for group in groups]
        made = self._creator(bare(optimizers), self._config)
        schedulers = to_list(made)
        if not schedulers or not all(hasattr(item, "step") and hasattr(item, "state_dict") for item in schedulers):
            raise TypeError(f"lr_scheduler_creator must return a torch scheduler or several, but returned {made!r}.")
        self._live = vars(self.system)["lr_schedulers"] = schedulers
        if self.saved is not None:
            self.load_state_dict({"schedulers": self.saved})
            for group, settings in zip(groups, before, strict=True):  # Making a scheduler sets the first rate.
                group.update(settings)

    def on_batch_end(self, data: Data) -> None:
        if self._frequency == "batch" and self.system.mode == "train":
            for scheduler in self._live:
                scheduler.step(*([float(data[LOSS])] if isinstance(scheduler, ReduceLROnPlateau) else []))

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        judged = "eval" if system.pipeline.get_ds_ids(system.epoch_idx, "eval") else "train"
        if self._frequency != "epoch":
            return
        for scheduler in self._live:
            if isinstance(scheduler, ReduceLROnPlateau):
                if system.mode == judged:
                    scheduler.step(float(data[LOSS]))
            elif system.mode == "train":
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self._live] or self.saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = state["schedulers"]
        if self._live and self.saved is not None:
            if len(self._live) != len(self.saved):
                raise ValueError(f"{len(self.saved)} scheduler(s) were saved, but there are {len(self._live)} now.")
            for scheduler, saved in zip(self._live, self.saved, strict=True):
                scheduler.load_state_dict(copy.deepcopy(saved))

    def on_close(self, error: BaseException | None) -> None:
        self.saved, self._live = self.state_dict()["schedulers"], []
        vars(self.system).pop("lr_schedulers", None)
