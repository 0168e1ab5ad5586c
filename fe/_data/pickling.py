"""Pickle users' ops and data sets for workers, which never import the user's script."""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from fe._core.origin import installed_folders

_LARGE = 1 << 14
"""Arrays from this many bytes on travel through shared memory."""


def dump(
    value: Any, scripts_by_value: bool = False, refer: Callable[[Any], Any] | None = None, large: int = _LARGE
) -> tuple[bytes, list[pickle.PickleBuffer]]:
    """Pickle `value`, leaving out its large arrays, which are returned beside it.

    With `scripts_by_value`, code from the user's own single files is copied as it stands, as that of `__main__` always
    is. Workers then need not run those files, and they see the globals' present values. `refer` gives the persistent id
    of an object that is to be left out, or None.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            whole_file = type(obj) is np.memmap and isinstance(obj.base, mmap.mmap) and obj.mode != "c"
            if whole_file and os.path.exists(obj.filename or ""):
                order = "C" if obj.flags.c_contiguous else "F"
                return np.memmap, (obj.filename, obj.dtype, "c", obj.offset, obj.shape, order)
            if type(obj) is CodeType:  # cloudpickle leaves out the file's name, which a traceback needs.
                make, fields = self.dispatch_table[CodeType](obj)
                return make, tuple(obj.co_filename if field == "<dynamic-code>" else field for field in fields)
            return super().reducer_override(obj)

    if refer:
        Pickler.persistent_id = staticmethod(refer)
    buffers: list[pickle.PickleBuffer] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < large:
            return True
        buffers.append(buffer)
        return False

    known = cloudpickle.list_registry_pickle_by_value()
    scripts = [module for module in _scripts() if module.__name__ not in known] if scripts_by_value else []
    file = io.BytesIO()
    try:
        for module in scripts:
            cloudpickle.register_pickle_by_value(module)
        Pickler(file, protocol=5, buffer_callback=in_band).dump(value)
    finally:
        for module in scripts:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), buffers


def dump_job(value: Any, refer: Callable[[Any], Any] | None = None) -> tuple[bytes, list[pickle.PickleBuffer]]:
    """Like `dump`, with scripts by value unless they hold something that cannot be pickled."""
    try:
        return dump(value, True, refer)
    except Exception:
        return dump(value, False, refer)


def _scripts() -> list[ModuleType]:
    """The loaded Python files that are neither installed nor part of a package."""
    modules = dict(sys.modules)
    files = {name: vars(module).get("__file__") for name, module in modules.items() if type(module) is ModuleType}
    return [
        modules[name]
        for name, file in files.items()
        if isinstance(file, str)
        and file.endswith(".py")
        and not file.endswith("__init__.py")
        and not file.startswith(installed_folders())
        and not files.get(name.rpartition(".")[0])
        and modules[name].__name__ == name != "__main__"
    ]
