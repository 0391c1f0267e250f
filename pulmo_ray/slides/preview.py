"""Pictures of what was found on a slide. They come from the scan itself, never from its label or macro image."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin
from scipy import ndimage

from pulmo_ray.base import storage
from pulmo_ray.base.names import base_name
from pulmo_ray.base.storage import File

_SIDES = (1024, 220)
_OUTLINE, _INK = (0, 150, 60), (255, 210, 0)


def _encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def _seal(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()


def mask_png(mask: np.ndarray) -> bytes:
    """Encode a mask as a PNG. It holds a hash of its own pixels, by which an edit shows."""
    image, facts = Image.fromarray(mask.astype(np.uint8) * 255), PngImagePlugin.PngInfo()
    facts.add_text("pulmo", _seal(image))
    return _encoded(image, "PNG", pnginfo=facts)


def _is_as_written(url: str) -> bool:
    try:
        image = Image.open(io.BytesIO(storage.read(url)))
        return image.info.get("pulmo") == _seal(image)
    except (OSError, Image.DecompressionBombError):
        return False


def edited_masks(folder: str) -> dict[str, File]:
    """Find, by slide id, the masks in a check's folder that are no longer as `mask_png` made them."""
    files = [file for file in storage.list_files(folder) if file.url.endswith(".png")]
    with ThreadPoolExecutor(16) as pool:
        unchanged = pool.map(_is_as_written, [file.url for file in files])
    return {base_name(f.url).removesuffix(".png"): f for f, same in zip(files, unchanged, strict=True) if not same}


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


def names_own_masks(masks: str | None, out: str) -> bool:
    """Whether --masks is the folder that the check in `out` writes. Its edited masks are used anyway."""
    return masks is not None and storage.identity(masks) == storage.identity(storage.join(out, "masks"))
