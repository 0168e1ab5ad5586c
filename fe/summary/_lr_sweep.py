"""What `Estimator.find_lr` found."""

from dataclasses import dataclass

import numpy as np

from fe._core.files import PathLike


@dataclass(frozen=True, repr=False)
class LRSweep:
    """The training loss under a learning rate that rises with each step.

    Attributes:
        model_name: The model whose rate rose.
        loss_name: The key of its loss.
        rates: The rate of each step.
        losses: The loss of each step, before its update.
    """

    model_name: str
    loss_name: str
    rates: np.ndarray
    losses: np.ndarray

    @property
    def smoothed(self) -> np.ndarray:
        """Each loss averaged with the two on either side of it."""
        return np.array([self.losses[max(at - 2, 0) : at + 3].mean() for at in range(len(self.losses))])

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate at the lowest smoothed loss. None if that is no lower than the noise of the start."""
        smoothed, start = self.smoothed, self.losses[: max(len(self.losses) // 5, 3)]
        lowest = int(smoothed.argmin())
        return float(self.rates[lowest] / 10) if smoothed[lowest] < start.mean() - 2 * start.std() else None

    def plot(self, save_path: PathLike | None = None) -> None:
        """Show the loss against the rate, or save the picture at `save_path`."""
        from fe.summary._figures import label, literal, panels, present, tidy

        figure, (axes,) = panels(1)
        axes.semilogx(self.rates, self.losses, color="C0", alpha=0.3, label="each step")
        axes.semilogx(self.rates, self.smoothed, color="C0", label="smoothed")
        if (rate := self.suggestion) is not None:
            axes.axvline(rate, color="C1", linestyle="--", label=f"suggestion: {rate:.2g}")
        low, high = self.losses.min(), self.losses[: int(self.smoothed.argmin()) + 1].max()
        if high > low:  # A loss that explodes would flatten the rest.
            axes.set_ylim(low - 0.1 * (high - low), high + 0.5 * (high - low))
        axes.set_xlabel(label(f"learning rate of {self.model_name}"), **literal())
        axes.set_ylabel(label(self.loss_name), **literal())
        axes.legend(frameon=False)
        tidy(axes)
        present(figure, "find_lr", save_path, verbose=False)

    def __repr__(self) -> str:
        found = "no clear fall" if self.suggestion is None else f"suggestion={self.suggestion:.2g}"
        return f"LRSweep({self.model_name!r}, {len(self.rates)} steps up to {self.rates[-1]:.2g}, {found})"
