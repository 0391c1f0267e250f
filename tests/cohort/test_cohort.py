import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulmo_ray.base.errors import InputError
from pulmo_ray.cohort.cohort import build_cohort
from pulmo_ray.cohort.splits import make_splits, split_table
from pulmo_ray.config.cohort import SplitOptions
from pulmo_ray.config.train import TrainConfig

LABELS = pd.DataFrame(
    {
        "slide_id": [f"{n:03d}" for n in range(48)],
        "patient_id": [f"P{n // 2}" for n in range(48)],
        "label": [("LUAD", "LUSC")[n // 2 % 2] for n in range(48)],
        "site": [f"S{n // 12}" for n in range(48)],
        "months": [n // 2 + 1 for n in range(48)],
        "status": [int(n // 2 % 3 > 0) for n in range(48)],
    }
)


@pytest.fixture
def cohort(tmp_path):
    def build(table=LABELS, slides=LABELS["slide_id"], **options):
        if isinstance(table, pd.DataFrame):
            table.to_csv(tmp_path / "labels.csv", index=False)
            table = tmp_path / "labels.csv"
        task = {} if "time" in options else {"target": "label"}
        config = TrainConfig.parse({"store": "s", "out": "o", "labels": table, **task, **options})
        return build_cohort(config, slides if isinstance(slides, dict) else {name: [name] for name in slides})

    return build


def splits_of(found):
    return split_table(found.samples, found.splits)


@given(st.integers(0, 999), st.integers(12, 60), st.integers(2, 5))
def test_folds_keep_patients_whole_test_each_once_and_are_stratified(seed, patients, folds):
    rng = np.random.default_rng(seed)
    owner = np.repeat(np.arange(patients), rng.integers(1, 4, patients))
    samples = pd.DataFrame(
        {
            "sample_id": np.arange(len(owner)),
            "patient_id": owner,
            "group": owner,
            "label": rng.integers(3, size=patients)[owner],
        }
    )
    samples["stratum"] = samples["label"]
    rows = make_splits(samples, SplitOptions(folds=folds, seed=seed)).join(samples, on="sample")
    assert (rows.groupby(["fold", "patient_id"])["role"].nunique() == 1).all() and len(rows) == folds * len(samples)
    tested = rows[rows["role"] == "test"]
    assert sorted(tested["sample"]) == list(samples.index)
    counts = tested.groupby(["label", "fold"])["patient_id"].nunique().unstack(fill_value=0)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1


def test_tcga_slides_hide_956_patients(cohort, data):
    path = data / "tables/nsclc_labels.csv"
    rows = splits_of(cohort(path, pd.read_csv(path)["slide_id"]))
    assert (rows["sample_id"].nunique(), rows["patient_id"].nunique()) == (1053, 956)
    assert (rows.groupby(["fold", rows["sample_id"].str[:12]])["role"].nunique() == 1).all()


def test_real_survival_table_with_its_clam_split(cohort, data):
    table, split = pd.read_csv(data / "tables/luad_survival.csv"), pd.read_csv(data / "tables/luad_splits_0.csv")
    found = cohort(
        data / "tables/luad_survival.csv",
        table["slide_id"],
        time="survival_months",
        splits=data / "tables/luad_splits_0.csv",
    )
    assert found.samples["event"].sum() == (table.drop_duplicates("case_id")["censorship"] == 0).sum()
    by_role = splits_of(found).groupby("role")["patient_id"].agg(set)
    assert by_role["test"] == set(split["val"].dropna()) & set(table["case_id"])
    assert by_role["train"] | by_role["val"] <= set(split["train"])


def test_a_tcga_export_becomes_a_task_unedited(cohort, data):
    path = data / "tables/tcga_luad_clinical.txt"
    table = pd.read_csv(path, sep="\t", skiprows=[1, 2])
    slides = table["bcr_patient_barcode"] + "-01Z-00-DX1"
    found = cohort(path, slides, time="death_days_to", last_contact="last_contact_days_to")
    assert (len(found.samples), found.samples["event"].sum()) == (503, 123)
    assert found.samples.set_index("patient_id").at["TCGA-05-4245", "time"] == 395
    classes = ["early=Stage I,Stage IA,Stage IB", "Stage IV"]
    found = cohort(path, slides, target="ajcc_pathologic_tumor_stage", classes=classes, where="gender=female")
    stages = table.loc[table["gender"] == "FEMALE", "ajcc_pathologic_tumor_stage"]
    assert found.samples["label"].value_counts().to_dict() == {
        "early": stages.str.fullmatch("Stage I[AB]?").sum(),
        "Stage IV": (stages == "Stage IV").sum(),
    }
    mixed = [*slides, "TCGA-05-4245-11A-01-TS1"]
    with pytest.raises(InputError, match="--sample-type"):
        cohort(path, mixed, target="gender")
    assert len(cohort(path, mixed, target="gender", sample_type="diagnostic").samples) == len(slides)


def test_spellings_missing_labels_and_unmatched_rows(cohort):
    table = LABELS.assign(slide_id="scans/" + LABELS["slide_id"] + ".SVS")
    table.loc[[0, 1], "label"], table.loc[2, "label"], table.loc[3, "patient_id"] = (
        ["[Not Available]", ""],
        "lusc",
        "p1",
    )
    found = cohort(table, [*LABELS["slide_id"][:-1], "7"])
    assert found.task.classes == ("LUAD", "LUSC") and list(found.samples["sample_id"]) == list(LABELS["slide_id"][2:-1])
    assert found.samples["patient_id"].nunique() == 23 and "Left out 2 rows" in found.notes[0]
    assert list(found.unmatched["id"]) == ["scans/047.SVS", "000", "001", "7"]


def test_every_way_of_joining_a_patients_slides_agrees(cohort, tmp_path):
    expected = cohort(bag="patient").samples[["sample_id", "slides", "label"]]
    assert tuple(expected.iloc[0]) == ("P0", ("000", "001"), "LUAD")
    joined = LABELS.groupby("patient_id", as_index=False).agg({"slide_id": ";".join, "label": "first"})
    LABELS.rename(columns={"patient_id": "PATIENT"}).assign(FILENAME=LABELS["slide_id"] + ".h5")[
        ["PATIENT", "FILENAME"]
    ].to_csv(tmp_path / "slides.csv", index=False)
    for found in (cohort(joined), cohort(joined.drop(columns="slide_id"), slide_table=tmp_path / "slides.csv")):
        pd.testing.assert_frame_equal(found.samples[list(expected)], expected)


def test_the_meaning_of_1_is_stated_or_named_but_never_guessed(cohort):
    events = list(cohort(time="months", event="status").samples["event"])
    flipped = LABELS.assign(status=1 - LABELS["status"])
    for table, options in [
        (flipped, {"censored": "status"}),
        (flipped.rename(columns={"status": "Censorship"}), {}),
        (LABELS.assign(status=LABELS["status"] + 1), {"event": "status=2"}),
        (LABELS.assign(vital_status=LABELS["status"].map({0: "Alive", 1: "DEAD"})), {}),
    ]:
        assert list(cohort(table, time="months", **options).samples["event"]) == events
    with pytest.raises(InputError, match="--event COLUMN if 1 means"):
        cohort(time="months")
    with pytest.raises(InputError, match="not 0 or 1"):
        cohort(LABELS.assign(status=LABELS["status"] + 1), time="months", event="status")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"slides": {name: [name] for name in LABELS["slide_id"]} | {"047": ["000"]}}, "under two patients"),
        ({"table": pd.concat([LABELS, LABELS[:1].assign(label="LUSC")])}, "Conflicting labels"),
        ({"table": LABELS.assign(label=["rare"] * 2 + list(LABELS["label"][2:]))}, r"rare \(1 in all\)"),
        ({"table": LABELS.drop(columns="patient_id")}, "--patient-col"),
        ({"where": "site=S9"}, "no row has 'S9'"),
        ({"where": "label=LUAD"}, "has 1 class"),
    ],
)
def test_what_would_leak_or_mislead_is_refused(cohort, arguments, cause):
    with pytest.raises(InputError, match=cause):
        cohort(**arguments)


def test_hold_out_and_site_held_out(cohort):
    assert splits_of(cohort(holdout=0.25)).groupby("role")["patient_id"].nunique().to_dict() == {
        "train": 16,
        "val": 2,
        "test": 6,
    }
    rows = splits_of(cohort(holdout_by="site")).merge(LABELS, left_on="sample_id", right_on="slide_id")
    assert sorted(rows[rows["role"] == "test"].groupby("fold")["site"].agg(lambda s: "".join(set(s)))) == [
        "S0",
        "S1",
        "S2",
        "S3",
    ]


def test_splits_of_other_tools(cohort, tmp_path):
    fold = np.arange(48) // 4 % 3
    roles = {f"fold_{k}": np.where(fold == k, "test", "Train") for k in range(3)}
    LABELS.assign(fold=fold + 1).to_csv(tmp_path / "numbers.csv", index=False)
    LABELS.assign(**roles).to_csv(tmp_path / "bench.tsv", index=False, sep="\t")
    stamp = [
        {
            "train_patients": list(LABELS["patient_id"][fold != k]),
            "test_patients": list(LABELS["patient_id"][fold == k]),
        }
        for k in range(3)
    ]
    (tmp_path / "splits.json").write_text(json.dumps({"splits": stamp}))
    (tmp_path / "clam").mkdir()
    for k in range(3):
        ragged = {"train": LABELS["slide_id"][fold != k], "val": LABELS["slide_id"][fold == k]}
        pd.DataFrame({name: ids.reset_index(drop=True) for name, ids in ragged.items()}).to_csv(
            tmp_path / f"clam/splits_{k}.csv"
        )
    expected = splits_of(cohort(splits=tmp_path / "numbers.csv"))
    assert list(expected.query("role == 'test' and fold == 1")["sample_id"]) == list(LABELS["slide_id"][fold == 1])
    expected.to_csv(tmp_path / "ours.csv", index=False)
    for name in ("bench.tsv", "splits.json", "clam", "ours.csv"):
        pd.testing.assert_frame_equal(splits_of(cohort(splits=tmp_path / name)), expected)
    LABELS.assign(fold=np.arange(48) % 3).to_csv(tmp_path / "leaky.csv", index=False)
    with pytest.raises(InputError, match="leaks"):
        cohort(splits=tmp_path / "leaky.csv")


def test_events_are_not_borrowed_from_another_endpoint_or_lost_with_a_date(cohort):
    with pytest.raises(InputError, match="not clear that died"):
        cohort(LABELS.rename(columns={"months": "pfs_months", "status": "died"}), time="pfs_months")
    dead = LABELS["status"] == 1
    table = LABELS.assign(
        outcome=np.where(dead, "Dead", "Alive"), death=LABELS["months"].where(dead & (LABELS.index > 5))
    )
    found = cohort(table, time="death", last_contact="months")
    assert (found.samples["event"] == 0).sum() == 8 and len(found.samples) == 22


def test_patients_and_slides_with_the_same_numbers_are_not_confused(cohort, tmp_path):
    table = pd.DataFrame({"slide_id": range(1, 41), "patient_id": range(40, 0, -1), "label": ["a", "b"] * 20}).astype(
        str
    )
    pd.DataFrame({"patient_id": range(1, 41), "split": ["test"] * 10 + ["train"] * 30}).to_csv(
        tmp_path / "split.csv", index=False
    )
    rows = splits_of(cohort(table, table["slide_id"], splits=tmp_path / "split.csv"))
    assert set(rows.query("role == 'test'")["patient_id"].astype(int)) == set(range(1, 11))
    table[1:].drop(columns="label").to_csv(tmp_path / "slides.csv", index=False)
    found = cohort(table.drop(columns="slide_id"), table["slide_id"], slide_table=tmp_path / "slides.csv")
    assert "40" not in set(found.samples["patient_id"])


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (
            {"fold": np.arange(48) // 16, "split": ["train", "train", "test", "test"] * 12},
            "unclear what a fold trains on",
        ),
        ({"fold": np.arange(48) // 16 - 1}, "in no fold"),
        (
            {"split": ["train"] * 32 + ["val"] * 8 + ["test"] * 8, "slide_id": [*LABELS["slide_id"][:40], *"abcdefgh"]},
            "no test row",
        ),
    ],
)
def test_splits_that_could_be_misread_are_refused(cohort, tmp_path, columns, cause):
    LABELS.assign(**columns).to_csv(tmp_path / "split.csv", index=False)
    with pytest.raises(InputError, match=cause):
        cohort(splits=tmp_path / "split.csv")


def test_percentages_and_sample_barcodes(cohort):
    table = LABELS.assign(slide_id=[f"TCGA-05-{n:04d}-01" for n in range(48)], tps=[f"{2 * n}%" for n in range(48)])
    slides = table["slide_id"] + "Z-00-DX1"
    assert list(cohort(table, slides, where="tps<50%").samples["sample_id"]) == list(slides[:25])
    with pytest.raises(InputError, match="% sign"):
        cohort(table, slides, where="tps<50")


def test_a_class_that_is_spelt_in_two_ways_is_one_class_or_is_refused(cohort):
    stopped = LABELS.assign(label=LABELS["label"].mask(LABELS.index % 8 == 0, "LUAD."))
    pd.testing.assert_frame_equal(cohort(stopped).samples, cohort().samples)
    hyphens = LABELS.assign(label=[("small cell", "Non-small cell", "non small cell")[n // 2 % 3] for n in range(48)])
    with pytest.raises(InputError, match="'Non-small cell' and 'non small cell', which may be one class"):
        cohort(hyphens)
    assert cohort(hyphens, classes=["small cell", "NSCLC=non-small cell,non small cell"]).task.classes == (
        "NSCLC",
        "small cell",
    )
    signs = LABELS.assign(label=[("ER-PR+", "ER+PR-", "ER-PR-")[n // 2 % 3] for n in range(48)])
    assert len(cohort(signs).task.classes) == 3
