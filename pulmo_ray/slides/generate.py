"""A generated cohort of H&E-like slides, for the demo and for tests. No pixel of it comes from a patient."""

import io
from typing import IO

import numpy as np
import pandas as pd
import tifffile
from PIL import Image, ImageDraw

from pulmo_ray.base import storage
from pulmo_ray.base.tables import as_csv

_GLASS = (243, 243, 243)
_TILE_UM = 128


def _texture(rng: np.random.Generator, px: int, kind: str, stain: np.ndarray) -> Image.Image:
    """One tile: stroma with sparse nuclei, rings of cells around lumina, or a sheet of large cells."""
    mottle = rng.normal(0, 9, (12, 12, 1)) + np.array([228, 165, 200]) + stain
    image = Image.fromarray(mottle.clip(0, 255).astype(np.uint8)).resize((px, px), Image.Resampling.BICUBIC)
    draw, um = ImageDraw.Draw(image), px / _TILE_UM

    def disc(centre: np.ndarray, radius: float, colour: np.ndarray) -> None:
        extent = radius * rng.uniform(0.75, 1.25, 2)
        fill = tuple((colour + stain + rng.normal(0, 8)).clip(0, 255).astype(int).tolist())
        draw.ellipse([*(centre - extent) * um, *(centre + extent) * um], fill=fill)

    nucleus = np.array([95, 55, 140])
    for centre in rng.uniform(0, _TILE_UM, (rng.integers(20, 60), 2)):
        disc(centre, 2.5, nucleus)
    if kind == "glandular":
        for centre in rng.uniform(10, _TILE_UM - 10, (rng.integers(1, 5), 2)):
            radius = rng.uniform(12, 22)
            disc(centre, radius * 0.7, np.array([238, 228, 236]))
            for angle in np.arange(0, 2 * np.pi, 7 / radius):
                disc(centre + radius * np.array([np.cos(angle), np.sin(angle)]), 3.5, nucleus)
    if kind == "solid":
        for centre in rng.uniform(0, _TILE_UM, (rng.integers(30, 90), 2)):
            disc(centre, 4.5, nucleus)
    grain = rng.integers(-6, 7, (px, px, 1), np.int16)
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8))


def paint_slide(rng: np.random.Generator, tiles: int, kind: str, mpp: float = 0.5) -> np.ndarray:
    """A round section of `tiles` tiles on glass, with one focus of `kind` in stroma."""
    px, side = round(_TILE_UM / mpp), int(2 * np.sqrt(tiles / np.pi)) + 3
    cells = np.argwhere(np.ones((side, side)))
    section = cells[np.argsort(np.linalg.norm(cells - (side - 1) / 2, axis=1), kind="stable")[:tiles]]
    from_focus = np.argsort(np.linalg.norm(section - rng.choice(section), axis=1), kind="stable")
    focus, stain = max(round(tiles * rng.uniform(0.2, 0.6)), 1), rng.normal(0, 6, 3)
    image = Image.new("RGB", (side * px, side * px), _GLASS)
    for rank, (row, column) in enumerate(section[from_focus].tolist()):
        image.paste(_texture(rng, px, kind if rank < focus else "stroma", stain), (column * px, row * px))
    return np.asarray(image)


def write_svs(file: str | IO[bytes], pixels: np.ndarray, mpp: float | None) -> None:
    """A JPEG pyramid laid out as Aperio's scanners write it."""
    image = Image.fromarray(pixels)
    header = f"Aperio Image Library (generated)\n{image.width}x{image.height}" + (f"|MPP = {mpp}" if mpp else "")
    with tifffile.TiffWriter(file) as svs:
        for factor in (1, 4, 16):
            svs.write(
                np.asarray(image.reduce(factor)),
                tile=(240, 240),
                compression="jpeg",
                compressionargs={"level": 85},
                description=header,
                metadata=None,
            )


def generate_cohort(folder: str, patients: int, tiles: int, mpp: float = 0.5, seed: int = 0, prefix: str = "G") -> None:
    """Write `slides/` and `labels.csv`, with one slide a patient."""
    rows = []
    for patient in range(patients):
        rng = np.random.default_rng([seed, patient])
        kind, slide_id, buffer = ("glandular", "solid")[patient % 2], f"{prefix}{patient:03d}-1", io.BytesIO()
        write_svs(buffer, paint_slide(rng, round(tiles * rng.uniform(0.8, 1.2)), kind, mpp), mpp)
        storage.write(storage.join(folder, "slides", f"{slide_id}.svs"), buffer.getvalue())
        clinical = {"site": "AB"[patient // 2 % 2], "age": int(rng.normal(62 + 5 * (patient % 2), 9))}
        # A faint outcome: it goes with the pattern in three patients of four.
        clinical["mutation"] = "mutant" if (rng.random() < 0.75) == (kind == "glandular") else "wild type"
        rows.append({"slide_id": slide_id, "patient_id": f"{prefix}{patient:03d}", "pattern": kind} | clinical)
    storage.write(storage.join(folder, "labels.csv"), as_csv(pd.DataFrame(rows)))
