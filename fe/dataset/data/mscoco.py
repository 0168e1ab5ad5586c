"""COCO 2017: photographs with boxes, masks, captions and keypoints, by Tsung-Yi Lin and others."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.files import PathLike
from fe._core.imports import require
from fe.dataset._columns import TextColumn
from fe.dataset.data._store import Remote, Store, reading
from fe.dataset.dataset import FEDataset

_FILES = [
    Remote(f"{name}.zip", f"http://images.cocodataset.org/{place}/{name}.zip", f"md5:{md5}", folder)
    for place, name, md5, folder in [
        ("annotations", "annotations_trainval2017", "f4bbac642086de4f52a3fdda2de5fa2c", "annotations"),
        ("zips", "train2017", "cced6f7f71b7629ddf16f17bbcfab6b2", "train2017"),
        ("zips", "val2017", "442b8da7639aecaf257c1dceb8ba8c80", "val2017"),
    ]
]


def load_data(
    root_dir: PathLike | None = None,
    load_bboxes: bool = True,
    load_masks: bool = False,
    load_captions: bool = False,
    load_keypoints: bool = False,
    replacement: bool = True,
) -> tuple[FEDataset, FEDataset]:
    """Load the training and validation sets. The download is 20 GB.

    A sample has "image", a path, and "image_id". Each other key is a list with an entry per object or caption.

    Args:
        root_dir: Where data sets are kept.
        load_bboxes: Add "bbox": (x, y, width, height, category id). Crowds are kept, and boxes of area 1 or less
            are dropped.
        load_masks: Add "mask": a uint8 array the size of the image for each of those boxes. Needs the `coco` extra.
        load_captions: Add "caption".
        load_keypoints: Add "keypoint", int32 of shape (17, 3), and "keypoint_bbox", for each person who has any.
        replacement: Swap an image that lacks something asked for with a random one that has it all, in the
            validation set too. Pass False to evaluate on every image once.
    """
    if load_masks:
        require("pycocotools.mask", "coco", "mscoco.load_data(load_masks=True)")
    wanted = {"bbox": load_bboxes, "mask": load_masks, "caption": load_captions}
    wanted |= {"keypoint": load_keypoints, "keypoint_bbox": load_keypoints}
    annotations, *folders = Store("mscoco", root_dir).unpack(*_FILES)
    keys = [key for key in wanted if wanted[key]]
    train, validation = (_CocoDataset(folder, annotations, keys, replacement) for folder in folders)
    return train, validation


def _has_area(annotation: Mapping[str, Any]) -> bool:
    return annotation["bbox"][2] * annotation["bbox"][3] > 1


def _has_keypoints(annotation: Mapping[str, Any]) -> bool:
    return any(annotation["keypoints"][2::3])


# For each key: its file, which annotations count, and what is kept of one.
_SOURCES: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    "bbox": ("instances", _has_area, lambda item: [*item["bbox"], item["category_id"]]),
    "mask": ("instances", _has_area, lambda item: item["segmentation"]),
    "caption": ("captions", bool, lambda item: item["caption"]),
    "keypoint": ("person_keypoints", _has_keypoints, lambda item: item["keypoints"]),
    "keypoint_bbox": ("person_keypoints", _has_keypoints, lambda item: item["bbox"]),
}


class _CocoDataset(FEDataset):
    """Each image's annotations stay JSON in one flat buffer, as millions of small objects would be slow to share."""

    def __init__(self, folder: Path, annotations: Path, keys: list[str], replacement: bool) -> None:
        self._folder, self._replacement = str(folder), replacement
        found: dict[str, dict[int, list[Any]]] = {key: defaultdict(list) for key in keys}
        for kind in dict.fromkeys([_SOURCES[key][0] for key in keys] or ["captions"]):
            path = annotations / f"{kind}_{folder.name}.json"
            with reading(path):
                content = json.loads(path.read_bytes())
                images = sorted((i["id"], i["file_name"], i["height"], i["width"]) for i in content["images"])
                for key in keys:
                    source, counts, kept = _SOURCES[key]
                    if source == kind:
                        for item in filter(counts, content["annotations"]):
                            found[key][item["image_id"]].append(kept(item))
        self._images = TextColumn.of(map(json.dumps, images))
        self._annotations = {key: TextColumn.of(json.dumps(found[key][image[0]]) for image in images) for key in keys}
        self._complete = np.array([all(found[key][image[0]] for key in keys) for image in images], bool)
        self._reselect(None)

    def __len__(self) -> int:
        return len(self._complete if self._kept_rows is None else self._kept_rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._source_rows(self._position(index))
        if self._replacement and not self._complete[row]:
            if not len(self._spares):
                raise DataError(f"No image here has all of {list(self._annotations)}. Pass replacement=False.")
            row = np.random.choice(self._spares)
        image_id, name, height, width = json.loads(self._images.get(row))
        sample = {"image": os.path.join(self._folder, name), "image_id": image_id}
        for key, column in self._annotations.items():
            sample[key] = [_decode(key, item, height, width) for item in json.loads(column.get(row))]
        return sample

    def __fe_describe__(self, index: int) -> str:
        row = self._source_rows(index)
        path = os.path.join(self._folder, json.loads(self._images.get(row))[1])
        return f"an image drawn in place of {path}" if self._replacement and not self._complete[row] else path

    def _narrow(self, positions: np.ndarray) -> None:
        self._reselect(self._source_rows(positions))

    def _reselect(self, rows: np.ndarray | None) -> None:
        self._kept_rows = rows
        self._spares = np.flatnonzero(self._complete) if rows is None else rows[self._complete[rows]]


def _decode(key: str, item: Any, height: int, width: int) -> Any:
    if key == "keypoint":
        return np.array(item, np.int32).reshape(-1, 3)
    if key != "mask":
        return item if key == "caption" else tuple(item)
    from pycocotools import mask

    if isinstance(item, list):
        if not (polygons := [polygon for polygon in item if len(polygon) >= 6]):
            return np.zeros((height, width), np.uint8)
        item = mask.merge(mask.frPyObjects(polygons, height, width))
    elif isinstance(item["counts"], list):
        item = mask.frPyObjects(item, height, width)
    return np.ascontiguousarray(mask.decode(item))
