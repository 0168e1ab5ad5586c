"""`import fe.compat` lets scripts that were written for FastEstimator import `fastestimator`, and get fe's objects.

FastEstimator has a module for each class or function. Here such a path stands for the package of fe that holds it.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from fe._core.dialect import note_fastestimator_module
from fe._core.errors import did_you_mean

__all__: list[str] = []

_OLD = "fastestimator"

# The old modules that are not called after something in them, by package.
_IRREGULAR = {
    "architecture.pytorch": "wideresnet",
    "architecture.tensorflow": "wideresnet",
    "backend": "_tensor_normalize",
    "layers.pytorch": "hadamard",
    "layers.tensorflow": "hadamard instance_norm",
    "op.numpyop.univariate": "calibate",
    "op.tensorop.loss": "l2_regularization",
    "search.visualize": "cartesian heatmap parallel_coordinate_plot visualize",
    "summary.logs": "log_parse log_plot",
    "trace.io": "test_report",
    "util": "base_util img_data traceability_util util",
}

_FOLDERS = "Download it, and read its class folders with fe.dataset.LabeledDirDataset."
_TABLE = "Download it, list its files and labels in a table, and read that with fe.dataset.CSVDataset."
_TEXT = "Download it, and put its sentences in an fe.dataset.NumpyDataset."
_INSTEAD = {
    "cub200": _TABLE,
    "em_3d": "Download it, and put its tiles in an fe.dataset.NumpyDataset.",
    "food101": _FOLDERS,
    "mendeley": _FOLDERS,
    "mitmovie_ner": _TEXT,
    "nih_chestxray": "Download it, and read its images with fe.dataset.DirDataset.",
    "pascal_voc": _TABLE,
    "svhn": "Use fe.dataset.data.svhn_cropped for the single digits.",
    "tednmt": _TEXT,
    "tiny_imagenet": _TABLE,
    "unnatural_instructions": "Download it, and pass pandas.read_json(path, lines=True) as the data.",
    "usps": "Use fe.dataset.data.mnist or skl_digits.",
    "wikitext_103": "Download it, and read it with fe.dataset.ParquetDataset.",
}


class _Alias(ModuleType):
    """An old module. Its names are those of `_homes`: the modules of fe that hold what it held."""

    _homes: list[ModuleType]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__all__", "__version__"):
            raise AttributeError(name)
        for home in self._homes:
            value = getattr(home, name, None) if name.startswith("__") or name in _names(home) else None
            if value is not None and not isinstance(value, ModuleType):
                if name == "ModelOp":
                    note_fastestimator_module(sys._getframe(1).f_globals)
                return value
        if not name.startswith("__") and _homes_of(f"{self.__name__}.{name}"):
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(_lacking(f"{self.__name__}.{name}", self._homes))

    def __reduce__(self) -> tuple[Any, ...]:
        return _imported, (self.__name__,)

    def __dir__(self) -> list[str]:
        return sorted({name for home in self._homes for name in _names(home)})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != _OLD:
            return None
        if not _homes_of(name):  # `from ... import` would swallow a ModuleNotFoundError, and its message.
            raise ImportError(_lacking(name, _homes_of(name.rpartition(".")[0])), name=name)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        module = _Alias(spec.name)
        module._homes = _homes_of(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """It has no code of its own."""


def _imported(old: str) -> ModuleType:
    """An old module, for a worker that unpickles an op which refers to it. Finding this function turns them on."""
    return importlib.import_module(old)


def _homes_of(old: str) -> list[ModuleType]:
    """The modules of fe that an old path stands for. Empty if it stands for none."""
    if old == _OLD:
        return [importlib.import_module("fe")]
    parent, _, leaf = old.rpartition(".")
    package = next(iter(_homes_of(parent)), None)
    if package is None or package.__name__ != "fe" + parent.removeprefix(_OLD) or not hasattr(package, "__path__"):
        return []
    if not leaf.startswith("_") and importlib.util.find_spec(f"{package.__name__}.{leaf}"):
        module = importlib.import_module(f"{package.__name__}.{leaf}")
        return [module] if hasattr(module, "__path__") else [module, package]
    spelt = {name.replace("_", "").lower() for name in _names(package)}
    irregular = _IRREGULAR.get(package.__name__.removeprefix("fe."), "").split()
    return [package] if leaf in irregular or (leaf.islower() and leaf.replace("_", "") in spelt) else []


def _names(module: ModuleType) -> list[str]:
    """The public names. Of a plain module, all that it has."""
    listed = list(getattr(module, "__all__", ()))
    return listed if hasattr(module, "__path__") else [*listed, *(name for name in vars(module) if name[0] != "_")]


def _lacking(old: str, homes: list[ModuleType]) -> str:
    leaf = old.rpartition(".")[2]
    instead = f" {_INSTEAD[leaf]}" if leaf in _INSTEAD else did_you_mean(leaf, [n for h in homes for n in _names(h)])
    return f"fe has no {old}.{instead} docs/migrating.md lists what is left out, and what to use."


if _OLD in sys.modules and not isinstance(sys.modules[_OLD], _Alias):
    raise ImportError("FastEstimator itself is imported already. Import fe.compat before anything that imports it.")
sys.meta_path.insert(0, _Finder())
