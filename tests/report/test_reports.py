"""What a sweep hands to a reviewer, and what its model says of unfamiliar slides."""

import numpy as np
import openpyxl
import pytest

import pulmo_ray
from tests.support import in_browser, read_csv, shards_of, toy_cohort, write_store


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    store, labels = toy_cohort(root := tmp_path_factory.mktemp("reports"), patients=200)
    rows = read_csv(labels).replace({"A": "=1+1", "benign": "<b>*benign*</b>"})
    rows[:100].to_csv(root / "old.csv", index=False)
    options = {"labels": root / "old.csv", "aggregator": "mean", "folds": 3, "resamples": 100, "permutations": 100}
    pulmo_ray.sweep(store, target="label", by="site", covariates="months", ppv=0.55, out=root / "classes", **options)
    pulmo_ray.sweep(store, time="months", horizon=12, covariates="site", out=root / "survival", **options)
    return root


@pytest.mark.parametrize("name", ["classes", "survival"])
def test_the_page_has_every_part_and_fits_the_window(root, name, tmp_path):
    seen = in_browser(root / name / "report.html", tmp_path)
    assert seen["overflow"] == 0 and all(seen["widths"])
    for part in (
        "In short",
        "Baselines, on the same folds",
        "Keep in mind",
        "Contents",
        "Flow of",
        "Cohort",
        "TRIPOD+AI",
    ):
        assert part in seen["text"]
    tripod = read_csv(root / name / "tripod.csv")
    assert len(tripod) == 52 and (tripod["answer"].isna() == (tripod["status"] == "For the authors")).all()


def test_users_text_stays_text_in_the_workbook_and_on_the_card(root):
    cells = [cell for sheet in openpyxl.load_workbook(root / "classes/tables.xlsx") for row in sheet for cell in row]
    assert {cell.data_type for cell in cells if cell.value == "=1+1"} == {"s"}
    card = (root / "classes/model/model_card.md").read_text()
    assert r"\<b\>\*benign\*\</b\>" in card and f"AUC {read_csv(root / 'classes/metrics.csv')['value'][2]:.3f}" in card


def test_probabilities_at_the_horizon_hold_for_new_patients(root, tmp_path):
    new = pulmo_ray.predict(root / "store", model=root / "survival", no_heatmaps=True, out=tmp_path).table[100:]
    expected = np.where(np.arange(100) % 2, 1 - np.exp(-12 / 5), 1 - np.exp(-12 / 60))
    assert np.abs(new["event_probability"] - expected).mean() < 0.13
    ratio = read_csv(root / "survival/metrics.csv").set_index("metric").loc["observed_expected"]
    assert ratio["low"] < 1 < ratio["high"]


def test_unfamiliar_slides_are_marked_and_never_cleared(root, tmp_path):
    bags = {name: shard.embeddings for name, shard in shards_of(root / "store").items() if name >= "100"}
    odd = {f"odd{name}": tiles + np.r_[np.zeros(10), np.full(6, 2)] for name, tiles in bags.items()}
    outcome = pulmo_ray.predict(
        write_store(tmp_path / "new", bags | odd), model=root / "classes", no_heatmaps=True, out=tmp_path / "out"
    )
    usual, unusual = outcome.table[:100], outcome.table[100:]
    assert usual["unfamiliar"].mean() <= 0.07 and (usual["triage"] != "review").mean() > 0.8
    assert (
        unusual["unfamiliar"].all()
        and (unusual["triage"] == "review").all()
        and "unlike the training" in outcome.summary
    )
