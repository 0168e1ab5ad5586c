"""Read MATLAB files."""

import os
from collections.abc import Mapping
from typing import Any

from fe._core.errors import DataError, did_you_mean
from fe._core.files import PathLike, joined
from fe._core.keys import Keys, parse_keys
from fe.op.numpyop.numpyop import NumpyOp


class ReadMat(NumpyOp):
    """Read variables from a MATLAB .mat file of version 4 to 7.2. As in MATLAB, arrays have at least two axes.

    Args:
        inputs: The key of the file's path.
        outputs: Where to write each variable.
        mat_keys: The variables' names in the file, one for each output. By default, the output keys.
        mode: The modes to run in. None means all.
        ds_id: The data sets to run on. None means all.
        parent_path: The folder that relative paths start from.
    """

    def __init__(
        self,
        inputs: str,
        outputs: Keys,
        mat_keys: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        parent_path: PathLike = "",
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._names = self.outputs if mat_keys is None else parse_keys(mat_keys, "mat_keys")
        if len(self.inputs) != 1:
            raise ValueError(f"ReadMat takes the key of one path, but got {self.inputs}. Use one op for each file.")
        if not self.outputs or len(self._names) != len(self.outputs):
            raise ValueError(f"ReadMat needs one output for each variable, but got {self.outputs} for {self._names}.")
        self.parent_path = parent_path
        self.in_list, self.out_list = False, True

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Any]:
        from scipy.io import loadmat, whosmat

        if not isinstance(data, str | bytes | os.PathLike):
            raise DataError(f"ReadMat needs a path in {self.inputs[0]!r}, but got a {type(data).__name__}.")
        path = joined(self.parent_path, os.fsdecode(data))
        with path.open("rb") as file:
            try:
                variables = loadmat(file, variable_names=self._names)
            except NotImplementedError:
                raise DataError(
                    f"{path} is a version 7.3 file, which is HDF5. Save it in MATLAB with '-v7', or read it with h5py."
                ) from None
            except Exception as error:  # SciPy raises a dozen types for a damaged file.
                raise DataError(f"{path} is damaged, or is not a .mat file: {error}") from error
            for name in self._names:
                if name not in variables:
                    found = [entry[0] for entry in whosmat(file)]
                    raise DataError(f"{path} has no variable {name!r}, only {found}.{did_you_mean(name, found)}")
        return [variables[name] for name in self._names]
