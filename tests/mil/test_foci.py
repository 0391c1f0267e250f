"""Foci: their geometry, learning them from slide labels, and the stages that follow."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy import ndimage
from scipy.spatial.distance import pdist

import pulmo_ray
from pulmo_ray.base.records import Bag
from pulmo_ray.features.bags import _joined
from pulmo_ray.mil import detector
from pulmo_ray.mil.foci import find_foci
from pulmo_ray.report.heatmaps import polygons_of
from tests.support import read_csv, write_store

SIZES = ["negative", "itc", "micro", "macro"]


@given(st.integers(0, 999))
def test_foci_are_connected_components_and_outlines_hold_exactly_their_tiles(seed):
    grid = np.random.default_rng(seed).random((9, 9)) < 0.4
    cells, (parts, count) = np.argwhere(np.ones_like(grid)), ndimage.label(grid, np.ones((3, 3)))
    expected = sorted(1 + pdist(np.argwhere(parts == n + 1)).max(initial=0) for n in range(count))
    np.testing.assert_allclose(sorted(find_foci(cells, grid.ravel()).length), expected, rtol=0.003)
    rings = [Path(ring) for polygon in polygons_of(cells[grid.ravel()] * 256 + 7, 256) for ring in polygon]
    for offset in (20, 250):
        assert list(sum(ring.contains_points(cells * 256 + offset) * 1 for ring in rings) % 2 == 1) == list(
            grid.ravel()
        )


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Tumour lies to either side of normal tissue, so no linear scorer finds it all. Foci are columns of tiles."""
    rng, root, bags, rows = np.random.default_rng(0), tmp_path_factory.mktemp("nodes"), {}, []
    for number in range(96):
        size, tiles = rng.integers(4), rng.normal(size=(200, 12))
        length = [0, 1, rng.integers(3, 9), rng.integers(18, 24)][size]
        tiles[rng.integers(8) + 8 * np.arange(length), :3] += rng.choice([-6, 6])
        bags[name := f"patient_{number // 4:03d}_node_{number % 4}"] = tiles
        rows.append((name, name[:11], SIZES[size], 0.128 * length))
    pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "mm"]).to_csv(root / "labels.csv", index=False)
    write_store(root / "store", bags)
    return root


@pytest.mark.parametrize("aggregator", ["focus", "auto"])
def test_foci_are_found_measured_outlined_and_staged(nodes, aggregator, tmp_path):
    options = {"labels": nodes / "labels.csv", "target": "label", "order": SIZES, "folds": 2}
    pulmo_ray.train(nodes / "store", aggregator=aggregator, out=tmp_path / "run", **options)
    found, truth = read_csv(tmp_path / "run/predictions.csv"), read_csv(nodes / "labels.csv")
    assert (found["call"] == truth["label"]).mean() > 0.9 and np.isclose(found["focus_mm"], truth["mm"]).mean() > 0.9

    new = pulmo_ray.predict(nodes / "store", model=tmp_path / "run", stage="camelyon17", out=tmp_path / "new").table
    largest = new.loc[new["focus_mm"].idxmax()]
    outline, *_ = json.loads((tmp_path / f"new/foci/{largest['sample_id']}.geojson").read_text())["features"]
    assert outline["properties"]["measurements"]["focus_mm"] == largest["focus_mm"]
    pulmo_ray.evaluate(tmp_path / "run/predictions.csv", stage="camelyon17", resamples=100, out=tmp_path / "e")
    stages = read_csv(tmp_path / "e/stages.csv")
    assert (read_csv(tmp_path / "new/stages.csv")["stage"] == stages["label_stage"]).mean() > 0.9


def test_several_slides_in_a_bag_are_never_one_focus():
    part = Bag(np.zeros((3, 1)), np.array([[0, 0], [0, 1], [0, 2]]))
    assert find_foci(_joined([part, part]).cells, np.ones(6, bool)).longest == 3


def staged(tmp_path, system, cases):
    rows = pd.DataFrame([(p, *node.split()) for p, own in enumerate(cases) for node in own.split(",")])
    rows = rows.set_axis(["patient_id", "label", "station", "side"][: rows.shape[1]], axis=1)
    rows = rows.assign(**{f"prob_{name}": (rows["label"] == name) * 1 for name in SIZES})
    rows.rename_axis("sample_id").to_csv(table := tmp_path / "p.csv")
    pulmo_ray.evaluate(table, labels=table, stage=system, resamples=100, out=tmp_path / "out")
    return list(read_csv(tmp_path / "out/stages.csv")["stage"])


def test_camelyon17s_stages(tmp_path):
    cases = {
        "negative,negative": "pN0",
        "itc,negative": "pN0(i+)",
        "micro,micro,micro,micro": "pN1mi",
        "macro,micro,micro,itc": "pN1",
        "macro,micro,micro,micro": "pN2",
    }
    assert staged(tmp_path, "camelyon17", cases) == list(cases.values())


def test_lung_stages_go_by_station_and_side(tmp_path):
    cases = {
        "negative 4L right,itc 7 right": "pN0(i+)",
        "macro 11 left,negative 7 left": "pN1",
        "micro 7 left,macro 10L left": "pN2",
        "macro 4R R": "pN2",
        "macro 5 Right": "pN3",
        "micro 10R left": "pN3",
        "macro 1R right": "pN3",
    }
    assert staged(tmp_path, "lung", cases) == list(cases.values())
    with pytest.raises(pulmo_ray.InputError, match="4R or 4L"):
        staged(tmp_path, "lung", ["macro 4 left"])


def test_the_detectors_gradient_is_autograds():
    torch.manual_seed(0)
    network, batch, truth = detector._network(7), torch.randn(30, 7), torch.rand(30).round()
    loss = torch.nn.functional.binary_cross_entropy_with_logits(network(batch)[:, 0], truth)
    expected = torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(network.parameters())))
    with torch.no_grad():
        torch.testing.assert_close(detector.gradient(network, batch, truth), expected)
