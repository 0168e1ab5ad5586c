"""Send a matplotlib figure to a file, an array, a notebook or a window."""

import base64
import io
import sys
from typing import Any

import numpy as np

from fe._core.errors import check_choice, warn
from fe._core.files import Location, PathLike, as_path, atomic_path

_FORMATS = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".tif", ".tiff", ".webp", ".html")


def to_array(figure: Any, scale: float = 1) -> np.ndarray:
    """The figure as (H, W, 3) uint8."""
    from PIL import Image

    with Image.open(io.BytesIO(to_png(figure, scale))) as image:
        return np.array(image.convert("RGB"))


def to_png(figure: Any, scale: float = 1) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=figure.dpi * scale, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def save(figure: Any, save_path: PathLike | Location, scale: float = 1) -> Location:
    """Write the figure in the format that the suffix names, or with ".png" added if there is none."""
    path = as_path(save_path, "save_path")
    if path.is_dir():
        raise IsADirectoryError(f"save_path names the folder {path}. Name a file, such as {path / 'images.png'}.")
    path = path if path.suffix else path.with_suffix(".png")
    suffix = check_choice("The suffix of save_path", path.suffix.lower(), _FORMATS)
    with atomic_path(path) as temporary:
        if suffix == ".html":
            source = base64.b64encode(to_png(figure, scale)).decode()
            temporary.write_text(f'<!DOCTYPE html>\n<img src="data:image/png;base64,{source}">\n', encoding="ascii")
        else:
            figure.savefig(temporary, dpi=figure.dpi * scale)
    return path


def view(figure: Any, name: str, scale: float = 1, wait: bool = True) -> None:
    """Show the figure in the notebook, or else in the window called `name`, which the next such figure reuses."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.publish_display_data({"image/png": base64.b64encode(to_png(figure, scale)).decode()})
        return
    from matplotlib import pyplot

    window = pyplot.figure(name, clear=True)
    if window.canvas.required_interactive_framework is None and "module://" not in pyplot.get_backend():
        pyplot.close(window)
        warn("There is no screen or notebook to show a picture on. Save it instead, with save_path or save_dir.")
        return
    axes = window.add_axes((0, 0, 1, 1))
    axes.imshow(to_array(figure, scale))
    axes.set_axis_off()
    window.set_size_inches(np.minimum(figure.get_size_inches() * scale, (16, 9)))
    if wait:
        pyplot.show(block=True)
    else:
        pyplot.pause(0.001)
