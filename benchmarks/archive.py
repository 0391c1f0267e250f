"""What an archive's size and place cost: memory, resuming, one huge slide, and reading from a bucket.

A one-block ViT stands in for the encoder, except beside the bucket, so that the rest of the pipeline is what shows.
"""

import argparse
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image

from benchmarks.common import PULMO, peak_memory, print_row, slide_folder, timed
from pulmo_ray.base import storage
from tests.support import make_slide, save_timm_folder, section


def huge_slide(path: Path, side: int = 100_000) -> None:
    """A 40x pyramid with tissue in its middle quarter, from two tiles that are encoded once."""
    middle = len(section()) // 2
    tiles = []
    for pixels in (
        np.full((256, 256, 3), 243, np.uint8),
        section()[middle - 128 : middle + 128, middle - 128 : middle + 128],
    ):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
        tiles.append(buffer.getvalue())
    with tifffile.TiffWriter(path, bigtiff=True) as svs:
        for length in (side, side // 4, side // 16, side // 64):
            inside = np.abs(np.linspace(-1, 1, -(-length // 256))) < 0.5
            data = (tiles[int(row and column)] for row in inside for column in inside)
            layout = {"shape": (length, length, 3), "dtype": np.uint8, "tile": (256, 256), "compression": "jpeg"}
            svs.write(data, description="Aperio Image Library (generated)|MPP = 0.25", metadata=None, **layout)


def linked(slide: Path, count: int) -> Path:
    (folder := slide.with_name(f"{slide.stem}-{count}")).mkdir()
    for number in range(count):
        os.link(slide, folder / f"{number}.svs")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bucket", help="an s3:// folder to copy the slides to and time them from")
    parser.add_argument("--slides", type=Path, help="a folder of .svs files for --bucket; default: generated")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tiny = save_timm_folder(root / "tiny", seed=0)

        def extract(slides: object, store: str, encoder: object = tiny) -> list[object]:
            return [*PULMO, "extract", slides, "--encoder", encoder, "--out", root / store]

        if args.bucket:
            folder = slide_folder(args.slides)
            for path in folder.glob("*.svs"):
                storage.write(storage.join(args.bucket, path.name), path.read_bytes())
            local, remote = (
                timed(extract(where, n, "resnet50"))[0] for where, n in [(folder, "a"), (args.bucket, "b")]
            )
            print(f"resnet50 from disk {local:.1f} s, from the bucket {remote:.1f} s ({remote / local - 1:+.1%}).")
            return
        medium = make_slide(root / "medium.svs", tiles=300)
        huge_slide(root / "huge.svs")
        print_row("Slides", "Tiles", "Peak GB, all processes", "Peak GB, one process")
        for name, slides in {
            "10": linked(medium, 10),
            "100": linked(medium, 100),
            "One of 100,000 px square": root / "huge.svs",
        }.items():
            peaks = peak_memory(extract(slides, name))
            print_row(name, pd.read_csv(root / name / "slides.csv")["tiles"].sum(), *(f"{peak:.2f}" for peak in peaks))
        command = extract(linked(make_slide(root / "small.svs", tiles=4), 1000), "many")
        print(f"1,000 small slides: {timed(command)[0]:.1f} s, and {timed(command)[0]:.1f} s with nothing left to do.")


if __name__ == "__main__":
    main()
