"""Public data sets. Each module has a `load_data` function, as in `fe.dataset.data.mnist.load_data()`.

Files are kept in a folder per data set: under `root_dir` if it is given, else under the environment variable
`FE_DATA_DIR`, else under `~/.cache/fe`. Files that are already there are used.
"""

from fe._core.imports import lazy_names

__getattr__ = lazy_names(__name__)
