import shutil

import numpy as np
import pandas as pd
import tifffile
from PIL import Image, ImageFilter

from pulmo_ray.cohort.findings import association
from pulmo_ray.slides.outliers import score_outliers
from tests.slides.pictures import mosaic, on_glass, restained, write_tiff
from tests.support import make_slide, read_csv


def test_table_masks_and_findings(cluster, pulmo, tmp_path):
    slides, out = tmp_path / "slides", tmp_path / "out"
    path = make_slide(slides / "<b>=1.svs")
    label = np.full((64, 64, 3), (0, 0, 255), np.uint8)
    tifffile.imwrite(
        path, label, append=True, description="Aperio Image Library\nlabel 64x64", subfiletype=1, metadata=None
    )
    shutil.copy(path, slides / "copy.svs")
    make_slide(slides / "one/007.svs", 1, tiles=5)
    make_slide(slides / "two/007.svs", 2, tiles=6)
    make_slide(slides / "coarse.svs", 3, tiles=40, mpp=4)
    (tmp_path / "labels.csv").write_text("slide,patient,label\n<b>=1,p,x\ncopy,q,y\ngone,r,y\n")
    pulmo("check", slides, "--labels", tmp_path / "labels.csv", "--out", out, status=1)

    table = read_csv(out / "slides.csv")
    assert list(zip(table["slide_id"], table["tiles"], strict=True)) == [
        ("007", 5),
        ("007", 6),
        ("<b>=1", 12),
        ("coarse", 0),
        ("copy", 12),
    ]
    assert "too coarse" in table["reason"][3] and (out / "masks/coarse.png").exists()
    mask = np.asarray(Image.open(out / "masks/copy.png"))
    assert mask[len(mask) // 2, len(mask) // 2] == 255 and mask[0, 0] == 0
    assert abs(table["tissue_mm2"][4] / (12 * 0.128**2) - 1) < 0.1
    findings = " ".join(read_csv(out / "findings.csv")["finding"])
    for expected in ("'007' collides", "Duplicate files", "under two patients", "no slide: gone"):
        assert expected in findings
    assert "<b>" not in (out / "report.html").read_text()
    for preview in (out / "previews").iterdir():
        pixels = np.asarray(Image.open(preview), int)
        assert not (pixels[..., 2] - pixels[..., 0] > 200).any()


def test_confounding_is_found_where_it_is_and_not_among_many_small_sites():
    rng = np.random.default_rng(0)
    label = pd.Series(rng.integers(2, size=120))
    strength, p = association(label, label.where(rng.random(120) < 0.9, 1 - label))
    assert strength > 0.4 and p < 0.01
    assert association(label, pd.Series(rng.integers(50, size=120)))[1] > 0.01


def test_an_edited_mask_is_used_and_never_overwritten(pulmo, tmp_path):
    arguments = "check", make_slide(tmp_path / "a.svs"), "--out", tmp_path / "out"
    pulmo(*arguments)
    pulmo(*arguments)
    mask = Image.open(path := tmp_path / "out/masks/a.png")
    mask.paste(0, (0, 0, mask.width // 2, mask.height))
    mask.save(path)
    edited, tiles = path.read_bytes(), read_csv(tmp_path / "out/slides.csv")["tiles"].item()
    for flags in ([], ["--masks", path.parent]):
        assert "Used the edited masks of a" in pulmo(*arguments, *flags).out and path.read_bytes() == edited
        assert read_csv(tmp_path / "out/slides.csv")["tiles"].item() == tiles // 2


def test_the_bad_slides_come_first(pulmo, data, tmp_path):
    slides = {f"good_{seed}": on_glass(mosaic(data, seed)) for seed in range(14)}
    slides["x_blurred"] = np.asarray(Image.fromarray(slides.pop("good_0")).filter(ImageFilter.GaussianBlur(4)))
    slides["x_green"] = on_glass(restained(mosaic(data, 20), (0.6, 0.2, 0.4)))
    slides["x_pale"] = on_glass(243 - (243 - mosaic(data, 21).clip(0, 243)) // 4)
    slides["x_pen"] = slides.pop("good_1")
    slides["x_pen"][:, :200] = (30, 60, 170)
    (tmp_path / "slides").mkdir()
    for name, pixels in slides.items():
        write_tiff(tmp_path / f"slides/{name}.tif", pixels)
    pulmo("check", tmp_path / "slides", "--out", tmp_path / "out")

    reasons = read_csv(tmp_path / "out/slides.csv").set_index("slide_id")["outlier"].dropna()
    expected = {"x_blurred": "blurred", "x_green": "unusual colour", "x_pale": "pale", "x_pen": "pen marks"}
    assert list(reasons.index) == list(expected) and all(expected[name] in reasons[name] for name in expected)
    sheet = (tmp_path / "out/report.html").read_text().rpartition("Outliers come first")[2]
    assert max(map(sheet.index, expected)) < sheet.index("good_")


def test_few_of_a_thousand_ordinary_slides_are_outliers():
    rng = np.random.default_rng(0)
    spreads = {"focus": (0.4, 0.2), "stain_strength": (0.4, 0.25), "tiles": (3000, 0.9)}
    spreads |= {"red_absorbed": (0.25, 0.12), "blue_absorbed": (0.25, 0.08)}
    slides = pd.DataFrame({name: usual * rng.lognormal(0, sd, 1000) for name, (usual, sd) in spreads.items()})
    slides.loc[777, "focus"] = 0.08
    scores = score_outliers(slides.assign(ink=0.0))
    assert scores["outlier_score"].idxmax() == 777 and (scores["outlier"] != "").sum() < 10
