"""One rule for the same patient and the same slide, and a summary of what was understood."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.same_patient import patient_groups
from pulmo_ray.cohort.cohort import build_cohort
from pulmo_ray.cohort.exposure import public_pretraining_notes
from pulmo_ray.cohort.overlap import Roster, find_overlap
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.encoders.catalogue import pretraining_archives

PERSON = np.arange(48) // 2
LABELS = pd.DataFrame(
    {
        "slide_id": [f"s{n}" for n in range(48)],
        "patient_id": [f"P{n:03d}" for n in PERSON],
        "label": np.array(["mut", "WT"])[PERSON % 2],
        "site": np.array(["A", "B"])[PERSON // 12],
    }
)
RESPELLINGS = st.builds(
    lambda mark, word, gap, digits, end: f"{mark}{word}{gap if word else ''}{{:0{digits}d}}{end}",
    st.sampled_from(["", "'", "#"]),
    st.sampled_from(["P", "p", "Ｐ", "Pt", "Patient", "patient id", ""]),
    st.sampled_from(["", " ", "-", "_", "–", ".", "\u00a0", " - ", "/"]),
    st.integers(1, 6),
    st.sampled_from(["", "", ".", " "]),
)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    path = tmp_path_factory.mktemp("leaks") / "labels.csv"

    def call(table, slides=LABELS["slide_id"], **options):
        table.to_csv(path, index=False)
        task = {} if "time" in options or "target" in options else {"target": "label"}
        config = TrainConfig.parse({"store": "s", "out": "o", "labels": path, **task, **options})
        return build_cohort(config, slides if isinstance(slides, dict) else {name: [name] for name in slides})

    return call


def assert_whole(cohort, person_of):
    rows = cohort.splits.assign(person=cohort.splits["sample"].map(cohort.samples["slides"].str[0].map(person_of)))
    assert rows["person"].notna().all() and (rows.groupby(["fold", "person"])["role"].nunique() == 1).all()


PERSON_OF = dict(zip(LABELS["slide_id"], PERSON, strict=True))


@given(
    RESPELLINGS, st.sampled_from([{}, {"holdout": 0.3}, {"bag": "patient"}, {"holdout_by": "site"}]), st.integers(0, 9)
)
def test_however_an_id_is_respelt_its_patient_lies_on_one_side(build, spelling, design, seed):
    ids = [spelling.format(person) if row % 2 else f"P{person:03d}" for row, person in enumerate(PERSON)]
    assert_whole(build(LABELS.assign(patient_id=ids), seed=seed, **design), PERSON_OF)
    assert find_overlap(Roster.of(["P007"]), [spelling.format(7), spelling.format(70)]).ids == [spelling.format(7)]


@pytest.mark.parametrize(
    "pair",
    [
        *("TCGA-AA-0007|TCGA.AA.0007", "tcga_aa_0007_01A|TCGA-AA-0007", "C3L-00007|c3l.00007-21", "007|7.0"),
        *("12-345|12345", "S19-0012|s19/12", "José|JOSE", "P7|P7b", "P7|P7 (2)", "LUNG 7|lung_007", "P7.svs|P7"),
    ],
)
def test_ids_that_may_be_one_patient(pair):
    first, second = pair.split("|")
    assert list(patient_groups([first, second])) == [0, 0]
    assert Roster.of([first]).has_patient(second) and Roster.of([second]).has_patient(first)


@pytest.mark.parametrize("pair", ["P7|P70", "A007|B007", "1-11|11-1", "P001|01-001", "G000-1|G001", "A7|7", "7-1|7-2"])
def test_ids_that_are_two_patients(pair):
    assert list(patient_groups(pair.split("|"))) == [0, 1]
    assert not Roster.of(pair.split("|")[:1]).has_patient(pair.split("|")[1])


def test_a_loose_match_joins_no_bags_and_no_given_split_may_divide_it(build, tmp_path):
    table = LABELS.assign(patient_id=LABELS["patient_id"].mask(LABELS.index == 15, "P7"), months=LABELS.index // 2 + 1)
    table.loc[15, "months"] = 99
    cohort = build(table.assign(died=1), time="months")
    assert len(cohort.samples) == 25 and "P007 and P7" in " ".join(cohort.notes)
    table.assign(fold=table.index // 15).to_csv(tmp_path / "split.csv", index=False)
    with pytest.raises(InputError, match=r"different roles.*P007 and P7"):
        build(table, splits=tmp_path / "split.csv")
    with pytest.raises(InputError, match="may be of one patient: P007 and P7"):
        build(table.assign(site=table["site"].mask(table.index == 15, "B")), holdout_by="site")


@pytest.mark.parametrize("per_slide", ["patient_id", "subject", "case"])
@pytest.mark.parametrize("true_column", ["mrn", "PID", "patient_code", "Medical Record Number"])
def test_a_column_of_slides_beside_one_of_patients(build, per_slide, true_column):
    table = LABELS.rename(columns={"patient_id": true_column}).assign(**{per_slide: LABELS.index + 500})
    try:
        assert_whole(build(table), PERSON_OF)
    except InputError as error:
        assert f"--patient-col '{true_column}'" in str(error) and f"--patient-col '{per_slide}'" in str(error)
    assert_whole(build(table, patient_col=true_column), PERSON_OF)
    assert build(table, patient_col=per_slide).samples["patient_id"].nunique() == 48


def test_other_columns_about_patients_are_no_rivals(build):
    table = LABELS.assign(case=PERSON % 2, patient_age=PERSON % 7, case_id=LABELS.index, mrn=PERSON + 900)
    assert build(table).samples["patient_id"].nunique() == 24


def test_patients_and_slides_in_one_column(build):
    slides = {f"patient_{n // 3:03d}_node_{n % 3}": n // 3 for n in range(60)}
    nodes = pd.DataFrame(
        {"patient": [f"{s}.tif" for s in slides], "stage": [("itc", "macro")[n % 2] for n in range(60)]}
    )
    people = pd.DataFrame({"patient": [f"patient_{n:03d}.zip" for n in range(20)], "stage": "pN1"})
    for options in ({}, {"classes": ["itc", "macro"]}):
        cohort = build(pd.concat([people, nodes]), list(slides), target="stage", **options)
        assert len(cohort.samples) == 60 and cohort.samples["patient_id"].nunique() == 20
        assert cohort.task.classes == ("itc", "macro")
        assert_whole(cohort, slides)
    with pytest.raises(InputError, match=r"some begin alike.*--patient-col 'patient'"):
        build(nodes, list(slides), target="stage")


def test_one_file_under_two_names_of_one_patient(build):
    contents = {name: [name] for name in LABELS["slide_id"]} | {"s1": ["another file", "s0"]}
    with pytest.raises(InputError, match=r"under two names.*row 2 \(s0 of P000\) and row 3 \(s1 of P000\)"):
        build(LABELS, contents)


@pytest.mark.parametrize("folders", [True, False])
def test_a_filter_does_not_pick_between_two_slides_with_one_id(build, folders):
    ids = pd.Series([f"s{n % 24}" for n in range(48)])
    table = LABELS.assign(slide_id=LABELS["site"] + "/" + ids + ".svs" if folders else ids)
    with pytest.raises(InputError, match=r"s0 is under two .*row 2 .* and row 26 "):
        build(table, where="site=B")


def test_the_summary_counts_classes_and_each_reason_for_leaving_rows_out(build):
    table = LABELS.assign(stage=["", "IV", "NA", *["I"] * 45])
    table.loc[4:8, "label"] = ["pending", "QNS", "Pending", "", "Failed"]
    cohort = build(table, where="stage!=IV")
    assert cohort.task.classes == ("mut", "WT")
    assert cohort.notes[:2] == [
        "--where stage!=IV keeps 45 of 48 rows. Of those left out, 2 have no stage.",
        "Left out 5 rows without a result in label: empty (1), Failed (1), Pending (2), QNS (1).",
    ]
    assert cohort.task.describe(cohort.samples, TrainConfig(store="s", out="o", labels="l", target="label")) == [
        "Target label: 40 samples of 21 patients. Classes: mut 19, WT 21.",
        "Positive class: mut.",
    ]
    graded = LABELS.assign(label=LABELS["label"].map({"mut": "adequate", "WT": "inadequate"}))
    assert build(graded).task.classes == ("adequate", "inadequate")


@pytest.mark.parametrize(
    ("encoder", "archives"),
    [
        ("ctranspath", "TCGA"),
        ("kaiko-vitb8", "TCGA"),
        ("lunit-s8", "TCGA"),
        ("phikon_v2", "CPTAC TCGA"),
        ("pulmofoundation", "CPTAC"),
        ("uni_v1", ""),
        ("virchow2", ""),
        ("resnet50", ""),
    ],
)
def test_an_encoder_that_saw_a_public_cohort_is_noted(encoder, archives):
    samples = pd.DataFrame({"patient_id": ["TCGA-05-4244", "x", "P1"], "slides": [("a",), ("C3N-00001-21",), ("b",)]})
    notes = public_pretraining_notes(samples, encoder, pretraining_archives(encoder))
    assert [note.split()[4].rstrip(",") for note in notes] == archives.split()
    assert not public_pretraining_notes(samples[2:], encoder, pretraining_archives(encoder))
