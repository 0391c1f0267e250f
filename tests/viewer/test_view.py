"""`pulmo view`, as a process and in Chromium."""

import base64
import io
import shutil
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import psutil
import pytest
import tifffile
from PIL import Image

import pulmo_ray
from pulmo_ray.base import storage
from pulmo_ray.config.viewer import ViewConfig
from pulmo_ray.slides.generate import write_svs
from pulmo_ray.viewer import layers
from pulmo_ray.viewer.case_lists import Folder
from tests.browsing import chromium_page, fetch, photograph, served, shown
from tests.support import make_slide, read_csv, section, shards_of, write_scn

MARKUP = "=<img src=x onerror=alert(1)> & #1"


@pytest.fixture(scope="module")
def root(tmp_path_factory, cohort, tiny):
    """A store, a run with some wrong labels, and predictions of slides of which some are empty, damaged or gone."""
    shutil.copytree(cohort / "slides", (root := tmp_path_factory.mktemp("view")) / "slides")
    labels = read_csv(cohort / "labels.csv")
    labels.loc[:2, "pattern"] = labels["pattern"][:3].map({"solid": "glandular", "glandular": "solid"})
    labels.to_csv(root / "labels.csv", index=False)
    pulmo_ray.extract(root / "slides", encoder=tiny, out=root / "store")
    pulmo_ray.train(root / "store", labels=root / "labels.csv", target="pattern", folds=3, out=root / "run")
    for seed, name in enumerate([MARKUP, "gone"]):
        make_slide(root / "new" / f"{name}.svs", seed)
    write_svs(str(root / "new/blank.svs"), np.full((600, 600, 3), 240, np.uint8), 0.5)
    (root / "new/damaged.svs").write_bytes(b"no slide")
    pulmo_ray.predict(root / "new", model=root / "run", out=root / "predicted")
    (root / "new/gone.svs").unlink()
    return root


@pytest.fixture(scope="module")
def viewer(root):
    with served("view", root) as process:
        yield process


@pytest.fixture
def link(viewer):
    return viewer.links[0]


def pixels_of(layer):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(layer["image"].partition(",")[2]))))


def test_nothing_is_served_without_the_token_or_to_another_host(link, viewer):
    origin, token = link.split("?token=")
    for path in [
        "",
        "?token=",
        f"?token={token[:-1]}",
        "lists",
        "x/lists",
        "x/static/view.js",
        "é/lists".encode().hex(),
    ]:
        assert fetch(origin + path)[0] == 403
    assert fetch(link, "lists", headers={"Host": "example.org"})[0] == 403
    assert fetch(link, "lists", headers={"Host": "localhost:9000"})[1]["lists"] == ["predicted", "run", "store"]
    for path in ["static/../server.py", "static/%2e%2e/server.py", "report/../labels.csv", "report/labels.csv"]:
        assert fetch(link, path)[0] == 404
    assert fetch(link, "report/predicted/heatmaps/gone.png")[0] == 200
    assert "problem" in fetch(link, "slide", list="run", slide="../new/blank")[1]
    assert fetch(link, "cases", list="..")[0] == 400
    server = psutil.Process(viewer.pid)
    assert {own.laddr.ip for own in server.net_connections() if own.status == "LISTEN"} == {"127.0.0.1"}
    assert not any("/ray/" in part.path or "libtorch" in part.path for part in server.memory_maps())


def test_a_runs_map_is_that_of_the_fold_that_did_not_see_the_patient(root, link, tmp_path):
    for fold, rows in read_csv(root / "run/predictions.csv").groupby("fold"):
        name, out = rows["sample_id"].iloc[0], tmp_path / str(fold)
        pulmo_ray.predict(root / f"slides/{name}.svs", model=root / "run", fold=fold, out=out)
        raw = pd.read_parquet(out / f"attention/{name}.parquet")
        assert raw["attention"].sum() == pytest.approx(1, abs=1e-4)
        maps = fetch(link, "maps", list="run", case=name, slide=name)[1]
        best = raw.sort_values("attention", ascending=False)[:8]
        places = maps["layers"]["attention"]["places"]
        scaled = (best["attention"] - raw["attention"].min()) / np.ptp(raw["attention"])
        assert [place["score"] for place in places] == pytest.approx(scaled.tolist(), abs=0.02)
        saved = layers.saved_map_layers([str(out / f"attention/{name}.parquet")], 0)
        assert saved["layers"]["attention"]["box"] == maps["layers"]["attention"]["box"] and saved["mpp"] == 0.5
        assert places[0]["box"][:2] == best[["x", "y"]].iloc[0].tolist() and f"fold {fold}," in maps["caption"]


def test_cases_are_searched_sorted_bookmarked_and_noted(root, link):
    found = read_csv(root / "run/predictions.csv").set_index("sample_id")
    wrong = found[found["label"] != found["call"]]
    surest = max(wrong.index, key=lambda name: wrong.at[name, f"prob_{wrong.at[name, 'call']}"])
    with chromium_page() as page:
        page.goto(f"{link}#list=run")
        shown(page)
        names = page.locator("#cases tbody td:first-child")
        page.click("#cases th button:text('Case')")
        page.click("#cases th button:text('Case')")
        assert names.all_inner_texts() == sorted(found.index, reverse=True)
        page.fill("#search", found.index[3].lower())
        assert names.all_inner_texts() == [found.index[3]]
        page.fill("#search", "")
        page.select_option("[aria-label=Fold]", "1")
        assert set(names.all_inner_texts()) == set(found.index[found["fold"] == 1])
        page.select_option("[aria-label=Fold]", "")
        page.click("#errors")
        page.wait_for_selector(f"#case:text('{surest}')")
        assert set(names.all_inner_texts()) == set(wrong.index) and names.first.inner_text() == surest
        page.wait_for_selector("#show-attention")
        photograph(page, "run")

        page.click(".tiles a")
        page.wait_for_timeout(800)
        bookmark = page.url
        assert "width=768" in bookmark
        page.fill("#note", note := '=1+1, "necrosis"\n<b>é</b>')
        page.wait_for_selector("#note-state:has-text('Saved')")
        page.goto("about:blank")
        page.goto(bookmark)
        shown(page)
        assert page.inner_text("#case") == surest and page.input_value("#note") == note
        page.keyboard.press("+")
        page.wait_for_url(bookmark.replace("width=768", "width=384"))
        with page.expect_download() as download:
            page.click("#picture")
        assert np.asarray(Image.open(download.value.path()))[..., :3].std() > 10
        page.keyboard.press("n")
        page.wait_for_selector(f"#case:not(:text('{surest}'))")
    assert read_csv(root / "review_notes.csv")[["list", "case", "note"]].values.tolist() == [
        ["run", surest, f"'{note}"]
    ]


def test_empty_failed_and_missing_slides_say_why_and_names_stay_text(link):
    screens = {
        "blank": "#warning:has-text('no tissue found')",
        "damaged": "#notice:has-text('not a readable slide')",
        "gone": "#warning:has-text('on white'):has-text('no longer at')",
        MARKUP: ".tiles img",
    }
    with chromium_page() as page:
        page.goto(f"{link}#list=predicted")
        for number, (name, sign) in enumerate(screens.items()):
            page.get_by_role("cell", name=name, exact=True).click()
            page.wait_for_selector(sign)
            assert page.inner_text("#case") == name and not page.query_selector("img[src=x]")
            photograph(page, f"screen{number}")


def test_a_marker_in_the_corner_lines_up_with_its_layers_at_every_zoom(tmp_path):
    """The slide's bounds start at 3072, 1280. Its last tile is black, and only that one is in the map and the mask."""
    pixels = np.full((1792, 4096, 3), 255, np.uint8)
    pixels[-512:-256, -512:-256] = 0
    write_scn(tmp_path / "a.scn", pixels)
    x, y = 3072 + 4096 - 512, 1280 + 1792 - 512
    corners, scores = np.array([[3072, 1280], [x, y]]), np.array([0.0, 1.0])
    maps = {
        "attention": layers.attention_layer(corners, 256, scores),
        "foci": layers._foci_layer(corners, 256, 128, scores),
    }

    def extent(is_marked):
        rows, columns = np.nonzero(is_marked)
        return np.array([columns.min(), rows.min(), columns.max(), rows.max()])

    with served("view", tmp_path / "a.scn") as process, chromium_page() as page:
        page.route("**/cases?*", lambda route: route.fulfill(json=route.fetch().json() | {"hasMaps": True}))
        page.route("**/maps?*", lambda route: route.fulfill(json={"layers": maps}))
        page.goto(process.links[0])
        page.uncheck("#show-foci")
        for width, (dx, dy) in [(6000, (-1500, -600)), (1500, (0, 0)), (500, (128, 128)), (200, (250, 10))]:
            page.evaluate(f"location.hash = 'list=&case=a&slide=a&x={x + dx}&y={y + dy}&width={width}'")
            for _ in range(20):  # Until the zoom has ended, and the finest tiles are in.
                page.wait_for_timeout(500)
                urls = page.eval_on_selector_all("#slide canvas", "all => all.map(canvas => canvas.toDataURL())")
                slide, overlay = (pixels_of({"image": url}).astype(int)[:-50] for url in urls[:2])
                marker, painted = (slide[..., 0] < 128) & (slide[..., 3] > 0), overlay[..., 0] > overlay[..., 2] + 50
                if f"width={width}" in page.url and marker.any() and painted.any():
                    apart = np.abs(extent(marker) - extent(painted)).max()
                    if apart <= 2:
                        break
            assert apart <= 2 and marker.sum() == pytest.approx(painted.sum(), rel=0.15)
    assert np.abs(np.ptp(maps["foci"]["rings"][0], axis=0) - 256).max() <= 2


def test_a_corrected_mask_is_used_by_the_next_extract(tmp_path, tiny):
    make_slide(tmp_path / "slides/a.svs", tiles=30)
    pulmo_ray.extract(tmp_path / "slides", encoder=tiny, out=tmp_path / "store")
    before = shards_of(tmp_path / "store")["a"].corners
    x, y = (before[len(before) // 2] + 128).tolist()
    with served("view", tmp_path / "store") as process, chromium_page() as page:
        page.goto(f"{process.links[0]}#case=a&x={x}&y={y}&width=2000")
        shown(page)
        page.click("#correct")
        page.check("#erase")
        page.fill("#brush", "110")
        box = page.locator("#slide").bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2 - 20, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2 + 20, box["y"] + box["height"] / 2, steps=4)
        page.mouse.up()
        photograph(page, "mask")
        page.click("#save-mask")
        page.wait_for_selector("#mask-state:has-text('next extract')")
    for slides in ("slides", "slides/a.svs"):
        pulmo_ray.extract(tmp_path / slides, encoder=tiny, out=tmp_path / "store")
        after = shards_of(tmp_path / "store")["a"].corners
        assert set(map(tuple, before.tolist())) ^ set(map(tuple, after.tolist())) == {(x - 128, y - 128)}


def test_a_label_image_is_never_served_and_the_server_ends_with_its_readers(tmp_path):
    pixels, magenta = section(), np.full((300, 300, 3), (255, 0, 255), np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        file.write(pixels, tile=(256, 256), compression="jpeg", description="Aperio |MPP = 0.5", metadata=None)
        for name, kind in [("label", 1), ("macro", 9)]:
            file.write(magenta, description=f"Aperio \n{name} 300x300", subfiletype=kind, metadata=None)
    Image.fromarray(magenta).save(tmp_path / "a_label.png")
    with served("view", tmp_path) as process:
        [link] = process.links
        assert [case["id"] for case in fetch(link, "cases")[1]["cases"]] == ["a"]
        assert fetch(link, "report/a_label.png")[0] == 404
        helpers = psutil.Process(process.pid).children()
        for level in range(12):
            status, data = fetch(link, f"tiles/{level}/0/0.jpg", slide="a")
            assert status == 400 or np.asarray(Image.open(io.BytesIO(data)))[..., 1].mean() > 60
        next(child for child in helpers if "LokyProcess" in " ".join(child.cmdline())).kill()
        assert fetch(link, "tiles/8/0/0.jpg", slide="a")[0] == 200
        helpers = psutil.Process(process.pid).children()
        process.kill()
        for _ in range(100):
            if all(not child.is_running() or child.status() == "zombie" for child in helpers):
                break
            time.sleep(0.1)
        else:
            pytest.fail("readers outlived their server")
    with served("view", tmp_path, port=urlsplit(link).port) as again:
        assert again.links == [link]
    assert again.returncode == 0


def test_slides_and_notes_in_a_bucket(bucket, tmp_path):
    storage.write(f"{bucket}/a.svs", make_slide(tmp_path / "a.svs").read_bytes())
    with served("view", bucket) as process:
        [link] = process.links
        assert fetch(link, "slide", slide="a")[1]["mpp"] == 0.5 and fetch(link, "tiles/9/0/0.jpg", slide="a")[0] == 200
        drawing = fetch(link, "masks", slide="a")[1]["layers"]["tissue"]["image"].partition(",")[2]
        assert (
            fetch(link, "mask", {"png": drawing}, slide="a")[0]
            == fetch(link, "note", {"note": "x"}, case="a")[0]
            == 200
        )
    assert [Path(f.url).name for f in storage.list_files(bucket)] == ["a.svs", "a.svs.mask.png", "review_notes.csv"]


def test_results_that_have_moved_and_those_of_the_first_release_are_listed(root, version_1, tmp_path):
    for name in ("run", "store"):
        shutil.copytree(root / name, tmp_path / "moved" / name)
    found = Folder(ViewConfig(folder=tmp_path / "moved/run")).cases("")
    assert found.maps.store == str(tmp_path / "moved/store") and len(found.table) == 16
    released = Folder(ViewConfig(folder=version_1))
    assert len(released.lists) > 5 and all(len(released.cases(name).table) for name in released.lists)


def test_what_cannot_be_served_is_refused(pulmo, root, tmp_path):
    assert "holds no slides" in pulmo("view", tmp_path, status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in pulmo("view", root / "run", "--port", taken.getsockname()[1], status=2).err
