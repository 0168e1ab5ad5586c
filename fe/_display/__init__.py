"""Pictures of images, masks, boxes, keypoints and text. Users import the displays from `fe.util`."""

from fe._display.display import BatchDisplay, Display, GridDisplay, ImageDisplay

__all__ = ["BatchDisplay", "Display", "GridDisplay", "ImageDisplay"]
