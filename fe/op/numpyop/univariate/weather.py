"""Ops that put weather into RGB photographs. All need the albumentations extra."""

from collections.abc import Sequence

import numpy as np

from fe._core.errors import DataError, check_choice, check_count
from fe._core.keys import Keys
from fe.op.numpyop.univariate._base import (
    check_limits,
)
from fe.op.numpyop.univariate._image import (
    WrappedOp,
)
from fe.op.op import random_op


class _Weather(WrappedOp):
    _channels = (3,)


@random_op("always")
class RandomFog(_Weather):
    """Add fog. Needs the albumentations extra.

    Args:
        fog_coef_lower: The least thickness, from 0 to 1.
        fog_coef_upper: The most.
        alpha_coef: The opacity of each patch, from 0 to 1.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        fog_coef_lower: float = 0.3,
        fog_coef_upper: float = 1.0,
        alpha_coef: float = 0.08,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        thickness = check_limits("(fog_coef_lower, fog_coef_upper)", (fog_coef_lower, fog_coef_upper), 0, 1)
        self._wrap("RandomFog", fog_coef_range=thickness, alpha_coef=alpha_coef)


@random_op("always")
class RandomRain(_Weather):
    """Add streaks of rain. Needs the albumentations extra.

    Args:
        slant_lower: The least sideways slant of the streaks.
        slant_upper: The most.
        drop_length: A streak's length in pixels, which must be less than the image's height.
        drop_width: Its width.
        drop_color: Its RGB color.
        blur_value: The size of the blur that follows.
        brightness_coefficient: The factor on brightness, up to 1.
        rain_type: None, "drizzle", "heavy" or "torrential".
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        slant_lower: int = -10,
        slant_upper: int = 10,
        drop_length: int = 20,
        drop_width: int = 1,
        drop_color: Sequence[int] = (200, 200, 200),
        blur_value: int = 7,
        brightness_coefficient: float = 0.7,
        rain_type: str | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._length = check_count("drop_length", drop_length)
        self._wrap(
            "RandomRain",
            slant_range=check_limits("(slant_lower, slant_upper)", (slant_lower, slant_upper)),
            drop_length=drop_length,
            drop_width=drop_width,
            drop_color=drop_color,
            blur_value=blur_value,
            brightness_coefficient=brightness_coefficient,
            rain_type=check_choice("rain_type", rain_type, [None, "drizzle", "heavy", "torrential"]) or "default",
        )

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if len(image) <= self._length:
            raise DataError(
                f"RandomRain needs a drop_length below the image's height, {len(image)}, not {self._length}."
            )
        return super()._edit(image, random)


@random_op("always")
class RandomShadow(_Weather):
    """Darken random polygons. Needs the albumentations extra.

    Args:
        shadow_roi: Where their corners may lie: `(left, top, right, bottom)`, as fractions of the image.
        num_shadows_lower: The fewest polygons.
        num_shadows_upper: The most.
        shadow_dimension: The number of corners that each has.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        shadow_roi: Sequence[float] = (0.0, 0.5, 1.0, 1.0),
        num_shadows_lower: int = 1,
        num_shadows_upper: int = 2,
        shadow_dimension: int = 5,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        count = check_limits("(num_shadows_lower, num_shadows_upper)", (num_shadows_lower, num_shadows_upper), 1)
        self._wrap("RandomShadow", shadow_roi=shadow_roi, num_shadows_limit=count, shadow_dimension=shadow_dimension)


@random_op("always")
class RandomSnow(_Weather):
    """Bleach the darker pixels, as snow would. Needs the albumentations extra.

    Args:
        snow_point_lower: The least amount of snow, from 0 to 1.
        snow_point_upper: The most.
        brightness_coeff: The factor on the lightness of those pixels.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        snow_point_lower: float = 0.1,
        snow_point_upper: float = 0.3,
        brightness_coeff: float = 2.5,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        amount = check_limits("(snow_point_lower, snow_point_upper)", (snow_point_lower, snow_point_upper), 0, 1)
        self._wrap("RandomSnow", snow_point_range=amount, brightness_coeff=brightness_coeff)


@random_op("always")
class RandomSunFlare(_Weather):
    """Add a sun, and a line of flares through it. Needs the albumentations extra.

    Args:
        flare_roi: Where the sun may lie: `(left, top, right, bottom)`, as fractions of the image.
        angle_lower: The least angle of the line, as a fraction of a full turn.
        angle_upper: The most.
        num_flare_circles_lower: The fewest flares.
        num_flare_circles_upper: The most.
        src_radius: The sun's radius, in pixels.
        src_color: Its RGB color.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        flare_roi: Sequence[float] = (0, 0, 1, 0.5),
        angle_lower: float = 0.0,
        angle_upper: float = 1.0,
        num_flare_circles_lower: int = 6,
        num_flare_circles_upper: int = 10,
        src_radius: int = 400,
        src_color: Sequence[int] = (255, 255, 255),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        circles = num_flare_circles_lower, num_flare_circles_upper
        self._wrap(
            "RandomSunFlare",
            flare_roi=flare_roi,
            angle_range=check_limits("(angle_lower, angle_upper)", (angle_lower, angle_upper), 0, 1),
            num_flare_circles_range=check_limits("(num_flare_circles_lower, num_flare_circles_upper)", circles, 1),
            src_radius=src_radius,
            src_color=src_color,
        )
