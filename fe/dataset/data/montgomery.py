"""The Montgomery County chest X-rays with lung masks, from the US National Library of Medicine."""

import csv
import io
import os

from fe._core.files import PathLike, atomic_path
from fe.dataset._files import list_files
from fe.dataset.csv_dataset import CSVDataset
from fe.dataset.data._store import Remote, Store, reading

_FILES = [
    Remote(
        "NLM-MontgomeryCXRSet.zip",
        "http://openi.nlm.nih.gov/imgs/collections/NLM-MontgomeryCXRSet.zip",
        None,
        "MontgomerySet",
    )
]
_FOLDERS = {"image": "CXR_png", "mask_left": "ManualMask/leftMask", "mask_right": "ManualMask/rightMask"}


def load_data(root_dir: PathLike | None = None) -> CSVDataset:
    """Load the paths "image", "mask_left" and "mask_right", which are relative to the data set's `parent_path`.

    Args:
        root_dir: Where data sets are kept.
    """
    (folder,) = Store("montgomery", root_dir).unpack(*_FILES)
    rows = [list(_FOLDERS)]
    with reading(folder):
        for image in list_files(folder / _FOLDERS["image"], ".png", recursive=False)[1][""]:
            rows.append([f"{folder.name}/{inner}/{os.path.basename(image)}" for inner in _FOLDERS.values()])
            for path in rows[-1]:
                (folder.parent / path).stat()
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    index, content = folder.parent / "montgomery.csv", text.getvalue().encode()
    if not index.is_file() or index.read_bytes() != content:
        with atomic_path(index) as partial:
            partial.write_bytes(content)
    return CSVDataset(index, delimiter=",")
