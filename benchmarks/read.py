"""Reading tiles and resizing them to 224 px on one core, beside an OpenSlide loop and bare cuCIM."""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import openslide
import simplejpeg
import tifffile
from PIL import Image
from torchvision import transforms

from benchmarks.common import print_row, slide_folder
from pulmo_ray.base.devices import prepare_process
from pulmo_ray.base.records import Transform
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.slides.formats import open_slide
from pulmo_ray.slides.grid import TileGrid, tile_geometry
from pulmo_ray.slides.opened import opened
from pulmo_ray.slides.sources import find_slides
from pulmo_ray.slides.tiles import read_tiles


def ours(path: str, grid: TileGrid) -> float:
    with closing(open_slide(path)) as slide:
        return sum(len(batch.rows) for batch in read_tiles(slide, grid, [Transform()], 64))


def openslide_loop(path: str, grid: TileGrid, then: Callable[[Image.Image], object] = np.asarray) -> float:
    with openslide.OpenSlide(path) as slide:
        for corner in zip(grid.x.tolist(), grid.y.tolist(), strict=True):
            tile = slide.read_region(corner, 0, (grid.tile_px, grid.tile_px)).convert("RGB")
            then(tile.resize((224, 224), Image.Resampling.BILINEAR))
    return len(grid)


def openslide_and_normalise(path: str, grid: TileGrid) -> float:
    normalise = transforms.Normalize(Transform().mean, Transform().std)
    return openslide_loop(path, grid, transforms.Compose([transforms.ToTensor(), normalise]))


def bare_cucim(path: str, grid: TileGrid) -> float:
    from cucim.clara import CuImage

    image = CuImage(path)
    for corner in zip(grid.x.tolist(), grid.y.tolist(), strict=True):
        np.asarray(image.read_region(corner, (grid.tile_px, grid.tile_px), 0))
    return len(grid)


def jpeg_alone(path: str, grid: TileGrid) -> float:
    """Decode the stored tiles whose centres lie in the grid's tiles, and count their area in tiles."""
    with tifffile.TiffFile(path) as tiff:
        page, kept = tiff.pages.first, set(zip(grid.x // grid.tile_px, grid.y // grid.tile_px, strict=True))
        side, across = page.tilewidth, page.chunked[1]
        centres = (np.array(np.divmod(np.arange(len(page.dataoffsets)), across)) * side + side // 2) // grid.tile_px
        chosen = [index for index, (row, column) in enumerate(centres.T.tolist()) if (column, row) in kept]
        for index in chosen:
            tiff.filehandle.seek(page.dataoffsets[index])
            data = tiff.filehandle.read(page.databytecounts[index])
            simplejpeg.decode_jpeg(page.jpegtables[:-2] + data[2:] if page.jpegtables else data)
    return len(chosen) * (side / grid.tile_px) ** 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=Path, help="a folder of JPEG .svs files; default: generated")
    options = EncodeOptions.parse({"slides": slide_folder(parser.parse_args().slides)})
    prepare_process(1)
    work, started = [], time.process_time()
    for source in find_slides(options)[0][:3]:
        with opened(source, options.tissue, options.cache_gb) as slide:
            work.append((source.url, slide.grid(*tile_geometry(slide.slide, slide.scale[0], 128, 224))))
    print(f"Opening a slide and finding its tissue: {1000 * (time.process_time() - started) / len(work):.0f} ms.")

    print_row("Reader", "Tiles per CPU-second", "pulmo is faster by")
    rates = []
    for name, read in {
        "pulmo: decode, check for damage, resize": ours,
        "OpenSlide, Pillow resize, normalise": openslide_and_normalise,
        "OpenSlide, Pillow resize": openslide_loop,
        "Bare cuCIM, tile by tile, no resize or check": bare_cucim,
        "JPEG decoding alone": jpeg_alone,
    }.items():
        started = time.process_time()
        rates.append(sum(read(*item) for item in work) / (time.process_time() - started))
        print_row(name, round(rates[-1]), rates[0] / rates[-1])


if __name__ == "__main__":
    main()
