"""Plain PNG and JPEG images, which are decoded whole."""

from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.slide import Level, Slide, flatten

MAX_PIXELS = 250_000_000


def open_picture(path: str) -> Image.Image:
    """Open an image under our own limit of size, which is above Pillow's."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        image = Image.open(path, formats=["PNG", "JPEG", "TIFF"])
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise SlideError(
            f"absurd size for a plain image: {image.width:,} x {image.height:,} px; the limit is {MAX_PIXELS:,} "
            "pixels. Save it as a tiled TIFF"
        )
    return image


class PictureReader(Slide):
    """The resolution in these files is a print size, so it is never taken as the scale."""

    reader = "pillow"
    scanner = "image"

    def __init__(self, path: str) -> None:
        with open_picture(path) as image:
            if image.mode not in ("RGB", "RGBA", "P"):
                raise SlideError(f"not brightfield RGB: the image has mode {image.mode}")
            if image.format == "JPEG":  # Pillow would fill damaged data with junk.
                self._pixels = simplejpeg.decode_jpeg(Path(path).read_bytes(), strict=True)
            else:
                self._pixels = flatten(image)
            self.levels = [Level(image.width, image.height, 1.0)]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return self._pixels[y : y + height, x : x + width]

    def close(self) -> None:
        del self._pixels
