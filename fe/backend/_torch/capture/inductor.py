"""Compiling a graph with Inductor."""

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fe._core.errors import warn
from fe._core.seeds import host_rng_kept
from fe.backend._dispatch import get_framework
from fe.backend._framework import Tensor
from fe.backend._torch.capture import private, ranges
from fe.backend._torch.capture.cache import cached
from fe.backend._torch.capture.replay import Replay
from fe.backend._torch.capture.tape import Layout

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]

FEWEST_CALLS = 8
"""A graph with fewer operators than this is not worth compiling, and is run as it is."""

_OPTIONS: dict[str, Any] = {"fallback_random": True}
"""Random numbers come from torch's own kernels, as they do without compiling."""
_GRAIN = 32_768
"""The fewest elements for which torch's own kernels wake their other threads."""


def check_compiler() -> None:
    """Raise if graphs cannot be compiled on this machine."""
    name = os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    if not shutil.which(name):
        raise RuntimeError(
            f"Network(compile=True) needs a C++ compiler on torch, but {name!r} was not found. Install one: "
            "`apt install g++` on Debian or Ubuntu, `dnf install gcc-c++` on Fedora, `xcode-select --install` on "
            "macOS, or Visual Studio's Build Tools on Windows. Name another in CXX, or leave out compile=True."
        )
    if get_framework("torch").device.type == "cuda" and not importlib.util.find_spec("triton"):
        raise RuntimeError(
            "Network(compile=True) needs Triton on a GPU. Run `pip install triton`, or leave out compile=True."
        )


def first_line(error: Exception) -> str:
    """An error in short."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0].rstrip(".")


class CompiledGraph:
    """A graph that is compiled when it first runs.

    Args:
        layouts: Those of its inputs.
        numbers: Theirs. The inputs that outlast a step have numbers below 0.

    Attributes:
        digest: Stands for the graph and the layouts, in any process.
        failure: Why it runs uncompiled, if Inductor could not compile it.
        is_empty: Whether it does nothing.
        compiles: Whether it is worth compiling.
        library: Its code, once that has been compiled for the CPU.
    """

    def __init__(self, graph: torch.fx.GraphModule, layouts: Sequence[Layout], numbers: Sequence[int]) -> None:
        self._graph, self._layouts, self._lasting = graph, layouts, [number < 0 for number in numbers]
        kinds = [(*layout[:3], layout.device.type) for layout in layouts]
        self.digest = hashlib.sha256(repr((graph.code, kinds)).encode()).hexdigest()
        self.failure = ""
        calls = sum(node.op == "call_function" for node in graph.graph.nodes)
        self.is_empty, self.compiles = not calls, calls >= FEWEST_CALLS
        self.library: Path | None = None
        self.run: Run = self._run_first

    def _run_first(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self.run = self._run_as_it_is
        if self.compiles:
            try:
                self.run = self._compile(tensors)
            except Exception as error:
                if (cause := ranges.explained(error)) is not error:  # The trial run has met a fault of the data.
                    self.run = self._run_first
                    raise cause from None
                self.failure = f"Inductor could not compile a graph, which runs as it is ({first_line(error)})"
                warn(f"{self.failure}.")
        return self.run(tensors)

    def _run_as_it_is(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad(), torch.autocast(tensors[0].device.type if tensors else "cpu", enabled=False):
            return self._graph.forward(*tensors)

    def _compile(self, tensors: Sequence[Tensor]) -> Run:
        devices = {layout.device for layout in self._layouts}
        if _is_on_the_host(devices):
            return self._from_library(tensors)
        with _compiling():
            function = private.compile_here(self._graph, self._examples(), _OPTIONS)

        def run(given: Sequence[Tensor]) -> Sequence[Tensor]:
            with torch.no_grad():
                return function(*given)

        return Replay(run, self._lasting) if _is_on_one_gpu(self._graph, devices) else run

    def _from_library(self, tensors: Sequence[Tensor]) -> Run:
        """The cache holds whole libraries, which load without the seconds that it takes to start Inductor."""
        key = self.digest, _cpu_options(), torch.get_num_threads(), _precision()
        library = cached(key, functools.partial(self._make_library, tensors)) / "graph.so"
        run, self.library = private.load_from_file(str(library)), library
        return run

    def _make_library(self, tensors: Sequence[Tensor], folder: Path) -> None:
        """It is tried on copies of `tensors`, since one that fails must not leave half a step."""
        built = folder.with_name("built")
        with _compiling():
            private.compile_to_file(self._graph, self._examples(), str(built / "graph.so"), _cpu_options())
            (built / "graph.so").rename(folder / "graph.so")
            for calls in built.glob("*wrapper.json"):  # The operators that it calls through torch's dispatcher.
                calls.rename(folder / "graph.json")
            private.load_from_file(str(folder / "graph.so"))(list(map(_copy, tensors)))

    def _examples(self) -> list[Tensor]:
        with private.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):  # Inductor caches nothing without one.
            return [layout.empty() for layout in self._layouts]


def _cpu_options() -> dict[str, Any]:
    """Images have had their layout chosen, and Inductor would copy each kernel into another at each step."""
    for_a_thread = max(_GRAIN // torch.get_num_threads(), 512)
    return {**_OPTIONS, "layout_optimization": False, "cpp.min_chunk_size": for_a_thread}


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, even if they leave gaps or repeat elements."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return tensor.as_strided([reach if tensor.numel() else 0], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _is_on_the_host(devices: set[torch.device]) -> bool:
    return devices <= {torch.device("cpu")} and get_framework("torch").device.type == "cpu"


def _is_on_one_gpu(graph: torch.fx.GraphModule, devices: set[torch.device]) -> bool:
    named = {node.kwargs["device"].type for node in graph.graph.nodes if node.kwargs.get("device")}
    return len(devices) == 1 and named | {device.type for device in devices} == {"cuda"}


@contextmanager
def _compiling() -> Iterator[None]:
    """Inductor's warnings about its own code are silent, and what it draws leaves no mark."""
    framework = get_framework("torch")
    generators = framework.rng_state()
    try:
        with warnings.catch_warnings(action="ignore"), host_rng_kept(), torch.no_grad():
            yield
    finally:
        framework.set_rng_state(generators)


def _precision() -> Any:
    return torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
