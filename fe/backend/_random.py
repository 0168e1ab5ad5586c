"""Random numbers for an op, whose state a checkpoint can save."""

from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.errors import check_count
from fe._core.seeds import fresh_seed
from fe.backend._dispatch import framework_name
from fe.backend._math import Generator, Tensor, get_math


class Stream:
    """An op's own random state: a seed and a count of draws. No draw touches a global generator.

    Draws are float32 tensors of the framework of `like`, on its device. Without `like` they are of the framework
    given to `build`, which on torch leaves them on the CPU; before `build` they are NumPy arrays. Sizes may be scalar
    tensors. It works under `tf.function` and inside `tf.while_loop`.

    Args:
        seed: None takes one from `fresh_seed` at `build`, or at the first draw.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else check_count("seed", seed, minimum=0) % 2**63
        self._draws = 0
        self._framework: str | None = None
        self._generator: Generator | None = None

    def build(self, framework: str | None) -> Generator:
        """Get ready to draw tensors of "torch" or "tf". Doing so again keeps the state."""
        if self._generator is None or framework != self._framework:
            state = self.state_dict()
            seed = fresh_seed() if state["seed"] is None else state["seed"]
            self._framework, self._generator = framework, get_math(framework).generator(seed)
            self._generator.seek(seed, state["draws"])
        return self._generator

    def uniform(self, shape: Sequence[Any] = (), like: Tensor = None) -> Tensor:
        """Values in [0, 1)."""
        return self._draw("uniform", like, shape)

    def beta(self, shape: Sequence[Any], alpha: float, like: Tensor = None) -> Tensor:
        """Values from Beta(alpha, alpha)."""
        return self._draw("beta", like, shape, alpha)

    def state_dict(self) -> dict[str, Any]:
        """The seed, which is None until one is chosen, and the count of draws."""
        seed, draws = self._generator.position() if self._generator else (self._seed, self._draws)
        return {"seed": seed, "draws": draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        self._seed = self.state_dict()["seed"] if state["seed"] is None else int(state["seed"])
        self._draws = int(state["draws"])
        if self._generator and self._seed is not None:
            self._generator.seek(self._seed, self._draws)

    def _draw(self, kind: str, like: Tensor, *arguments: Any) -> Tensor:
        framework = self._framework if like is None else framework_name(like)
        values = getattr(self.build(framework), kind)(*arguments)
        return values if like is None else get_math(framework).to_device(values, like)
