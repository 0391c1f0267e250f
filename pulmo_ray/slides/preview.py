"""Pictures of what was found on a slide. They come from the scan itself, never from its label or macro image."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

_SIDES = (1024, 220)
_OUTLINE, _INK = (0, 150, 60), (255, 210, 0)


def _encoded(image: Image.Image, kind: str) -> bytes:
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def mask_png(mask: np.ndarray) -> bytes:
    return _encoded(Image.fromarray(mask.astype(np.uint8) * 255), "PNG")


def previews(pixels: np.ndarray, tissue: np.ndarray, ink: np.ndarray | None) -> list[bytes]:
    """JPEGs, large and small, with the tissue outlined and ink tinted."""
    overview, pictures = Image.fromarray(pixels), []
    for side in _SIDES:
        width, height = (max(round(length * side / max(overview.size)), 1) for length in overview.size)
        image = np.array(overview.resize((width, height), Image.Resampling.BILINEAR))
        inside, inked = (
            np.asarray(Image.fromarray(mask.astype(np.uint8) * 255).resize((width, height), Image.Resampling.BOX)) > 127
            for mask in (tissue, np.zeros_like(tissue) if ink is None else ink)
        )
        image[inked] = image[inked] // 2 + np.array(_INK, np.uint8) // 2
        image[inside & ~ndimage.binary_erosion(inside, iterations=1 + side // 1000)] = _OUTLINE
        pictures.append(_encoded(Image.fromarray(image), "JPEG"))
    return pictures
