"""The base of ops that move an image together with its masks, boxes and keypoints."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.keys import Keys, parse_keys
from fe._core.seeds import SampleRandom
from fe.op._scales import Placing
from fe.op.numpyop.multivariate._annotations import BoxFormat, KeypointFormat, parse_format
from fe.op.numpyop.multivariate._geometry import Geometry, Size
from fe.op.numpyop.numpyop import BatchedOp

Given = Mapping[str, np.ndarray]
"""An op's stacked inputs by role: "image", "mask", "masks", "bbox", "keypoints".

Where `masks_in` lists keys, their roles are "masks[0]", "masks[1]" and so on, and each is like "mask".
"""

_PARAMETERS_OF = {"bbox": ["bbox_params"], "keypoints": ["keypoint_params"]}


class GeometricOp(BatchedOp, Placing):
    """Moves an image, its masks, its boxes and its keypoints together.

    Args:
        mode: The modes to run in. None means all.
        ds_id: The data sets to run on. None means all.
        image_in: The key of an image of shape (H, W) or (H, W, C).
        mask_in: The key of a mask of the same height and width. It keeps its labels and its dtype.
        masks_in: The key of several masks: a list, or an array of shape (K, H, W) or (K, H, W, C). Or a list of keys,
            each of one mask.
        bbox_in: The key of rows of four coordinates, each followed by any labels.
        keypoints_in: The key of rows of coordinates, each followed by any labels.
        image_out: Where to write the image. This and the other outputs default to their input keys.
        mask_out: Where to write the mask.
        masks_out: Where to write the masks: as one array, or, for a list of keys, to a list of as many.
        bbox_out: Where to write the boxes that remain in view, as an array with one row each.
        keypoints_out: Where to write the keypoints, as an array with one row each.
        bbox_params: "coco", "pascal_voc", "yolo" or "albumentations"; or a dict or an albumentations `BboxParams`
            with that `format` and filters such as `min_area` and `min_visibility`.
        keypoint_params: "xy" (the default), "yx", "xya", "xys", "xyas", "xysa" or "xyz"; or a dict or an
            albumentations `KeypointParams` with that `format`, `remove_invisible` and `angle_in_degrees`.
    """

    _boxes_are_ellipses = False

    def __init__(
        self,
        mode: Keys = None,
        ds_id: Keys = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        bbox_in: str | None = None,
        keypoints_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: Keys = None,
        bbox_out: str | None = None,
        keypoints_out: str | None = None,
        bbox_params: Any = None,
        keypoint_params: Any = None,
    ) -> None:
        roles = {
            "image": (image_in, image_out),
            "mask": (mask_in, mask_out),
            **_mask_roles(masks_in, masks_out),
            "bbox": (bbox_in, bbox_out),
            "keypoints": (keypoints_in, keypoints_out),
        }
        name = type(self).__name__
        for role, keys in roles.items():
            if not all(isinstance(key, str | None) for key in keys):
                raise TypeError(f"{role}_in and {role}_out take one key each, such as 'x', but got {keys}.")
            if keys[1] and not keys[0]:
                raise ValueError(f"{name} has {role}_out={keys[1]!r}, but no {role}_in to make it from.")
        if not (image_in or mask_in or masks_in):
            raise ValueError(f"{name} needs the key of an image or a mask, as in {name}(..., image_in='x').")
        if bbox_in and bbox_params is None:
            raise ValueError(f"{name} needs the boxes' format: bbox_params='coco', 'pascal_voc' or 'yolo'.")
        if (bbox_params is not None and not bbox_in) or (keypoint_params is not None and not keypoints_in):
            raise ValueError(f"{name} takes bbox_params only with bbox_in, and keypoint_params only with keypoints_in.")
        self._keys = {role: key for role, (key, _) in roles.items() if key}
        outputs = [roles[role][1] or key for role, key in self._keys.items()]
        if len(set(outputs)) < len(outputs):
            raise ValueError(f"{name} would write one key twice: {outputs}. Give each output a key of its own.")
        super().__init__(list(self._keys.values()), outputs, mode, ds_id)
        if bbox_in:
            self._boxes = parse_format(BoxFormat, "bbox_params", bbox_params)
        if keypoints_in:
            self._keypoints = parse_format(KeypointFormat, "keypoint_params", keypoint_params or "xy")
        if "masks" in self._keys or bbox_in or keypoints_in:
            self._per_sample = True

    def coordinate_keys(self) -> list[str]:
        """Its inputs that are neither an image nor a mask."""
        return [key for role, key in self._keys.items() if not role.startswith(("image", "mask"))]

    def arguments_for(self, places: Collection[int]) -> dict[str, Any]:
        """The arguments to change for an op that moves only the inputs at `places`. None leaves one out."""
        changes: dict[str, Any] = {}
        listed = [place for place, role in enumerate(self._keys) if role.startswith("masks[")]
        for place, role in enumerate(self._keys):
            if place not in places and place not in listed:
                changes |= dict.fromkeys([f"{role}_in", f"{role}_out", *_PARAMETERS_OF.get(role, ())])
        if listed:
            for name, keys in (("masks_in", self.inputs), ("masks_out", self.outputs)):
                changes[name] = [keys[place] for place in listed if place in places] or None
        return changes

    def _border_mode(self, given: int | str | None, *fills: Any) -> int | str:
        """The op's `border_mode`. By default it mirrors, unless that would show objects without their annotations."""
        if given is not None:
            return given
        if not ({"bbox", "keypoints"} & self._keys.keys() or any(np.any(fill) for fill in fills)):
            return "reflect"
        # It counts as an argument, since a copy of the op for data without boxes must give the same images.
        args, kwargs = self.__fe_arguments__
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        if "border_mode" in names[len(args) :]:
            self.__fe_arguments__ = args, {**kwargs, "border_mode": "constant"}
        elif "border_mode" in names:
            place = names.index("border_mode")
            self.__fe_arguments__ = (*args[:place], "constant", *args[place + 1 :]), kwargs
        return "constant"

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        """What to do to a batch of images of this size. An op with `_per_sample` gets batches of one."""
        raise NotImplementedError

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        given, size = self._read(columns)
        geometry = self._geometry(size, rng, given)
        moved = {
            role: _move(geometry, given[role], role != "image") for role in given if role == "image" or is_mask(role)
        }
        if self._per_sample and len(moved) < len(self.outputs):
            moved |= self._follow(geometry, given, size, next(iter(moved.values()), None))
        return list(moved.values())

    def _follow(self, geometry: Geometry, given: Given, size: Size, image: np.ndarray | None) -> dict[str, np.ndarray]:
        """Move what one sample has any number of: masks, boxes and keypoints. `image` has been moved already."""
        masks = [_move(geometry, mask[None], True) for mask in given["masks"][0]] if "masks" in given else []
        if image is None:
            image = masks[0] if masks else _move(geometry, np.zeros((1, *size), np.uint8), True)
        after = Size(*image.shape[1:3])
        moved = {}
        if "masks" in given:
            none = np.empty((0, *after, *given["masks"].shape[4:]), given["masks"].dtype)
            moved["masks"] = np.concatenate(masks) if masks else none
        if "bbox" in given:
            rows, key = given["bbox"][0], self._keys["bbox"]
            moved["bbox"] = self._boxes.move(rows, key, geometry.matrix(size), size, after, self._boxes_are_ellipses)
        if "keypoints" in given:
            rows, key = given["keypoints"][0], self._keys["keypoints"]
            moved["keypoints"] = self._keypoints.move(rows, key, geometry.matrix(size), size, after)
        return {role: value[None] for role, value in moved.items()}

    def _read(self, columns: Sequence[np.ndarray]) -> tuple[Given, Size]:
        """The inputs by role, and the size that the image and the masks share."""
        if len(columns) != len(self._keys):
            raise DataError(f"{type(self).__name__} takes a list with one value for each of {self.inputs}.")
        given = {
            role: column if column.dtype.isnative else column.astype(column.dtype.newbyteorder("="))
            for role, column in zip(self._keys, columns, strict=True)
        }
        size = None
        for role in given:
            if not role.startswith(("image", "mask")) or (role == "masks" and given[role].shape[1:] == (0,)):
                continue
            found = self._size_of(role, given[role])
            if size is not None and found != size:
                fix = "masks_in takes (K, H, W), and mask_in (H, W, K)" if role == "masks" else "Resize one to match"
                raise DataError(
                    f"{type(self).__name__} moves {self._keys[role]!r} with {self.inputs[0]!r}, but the one is "
                    f"{found} and the other {size}. {fix}."
                )
            size = found
        if size is None:
            raise DataError(f"{self._keys['masks']!r} is an empty list, which has no size. Pass image_in as well.")
        return given, size

    def _size_of(self, role: str, column: np.ndarray) -> Size:
        shape = column.shape[2 if role == "masks" else 1 :]
        if column.dtype.kind not in "biuf":
            hint = " If it is a path, put ReadImage first." if column.dtype.kind in "US" else ""
            problem = f"must hold numbers, but has dtype {column.dtype}.{hint}"
        elif len(shape) not in (2, 3) or 0 in shape:
            wanted = "(K, H, W) or (K, H, W, C)" if role == "masks" else "(H, W) or (H, W, C)"
            problem = f"must have shape {wanted}, with some pixels, but has {column.shape[1:]}."
        elif len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 8:
            problem = (
                f"has shape {shape}, which looks like channels first. "
                "Geometric ops take (H, W, C): put ChannelTranspose after them."
            )
        else:
            return Size(shape[0], shape[1])
        raise DataError(f"{type(self).__name__}'s {role.partition('[')[0]}_in, {self._keys[role]!r}, {problem}")


def is_mask(role: str) -> bool:
    """Whether an input of this role is one mask."""
    return role == "mask" or role.startswith("masks[")


def _mask_roles(masks_in: Keys, masks_out: Keys) -> dict[str, tuple[Any, Any]]:
    """The input and the output of each role that `masks_in` has."""
    if isinstance(masks_in, str) or not masks_in:
        return {"masks": (masks_in or None, masks_out)}
    inputs = parse_keys(masks_in, "masks_in")
    outputs = parse_keys(masks_out, "masks_out") or inputs
    if len(outputs) != len(inputs):
        raise ValueError(f"masks_out needs one key for each of masks_in, {inputs}, but got {outputs}.")
    return {f"masks[{number}]": pair for number, pair in enumerate(zip(inputs, outputs, strict=True))}


def _move(geometry: Geometry, batch: np.ndarray, as_mask: bool) -> np.ndarray:
    """Move a batch that may lack a channel axis."""
    return geometry.move(batch, as_mask) if batch.ndim == 4 else geometry.move(batch[..., None], as_mask)[..., 0]


_SHARED = tuple(inspect.signature(GeometricOp.__init__).parameters)[1:]


def shared(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's arguments that go on to `GeometricOp`."""
    return {name: arguments[name] for name in _SHARED if name in arguments}
