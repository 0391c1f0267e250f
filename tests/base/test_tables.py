import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.patients import patient_ids
from pulmo_ray.base.spelling import is_missing, one_spelling
from pulmo_ray.base.tables import as_csv, read_table

CLEAN = "slide_id,score\n007,0.5\na.b.1,1.25\n"


def read(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(str(tmp_path / name), ["slide_id", "score"])


def assert_clean(table):
    assert list(table.texts(table.require("slide_id"))) == ["007", "a.b.1"]
    assert list(table.numbers(table.require("score"))) == [0.5, 1.25]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "slide_id;score\n007;0,5\na.b.1;1,25\n",
        CLEAN.replace(",", "\t"),
        "Lung cohort, March\n\n" + CLEAN,
        " Slide ID , SCORE \n\n 007 , 0.5 \n,\na.b.1,125%\n\n",
        'slide_id,score,,\n"007","0,5",,\nslide_id,score,,\na.b.1,1.25e0,,\n',
        "sep=;\nslide_id;score\n007;0.5\na.b.1;1.25",
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    assert_clean(read(tmp_path, text))


def test_workbook_and_parquet(tmp_path):
    frame = pd.DataFrame({"slide_id": ["007", "a.b.1"], "score": [0.5, 1.25]})
    frame.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"Read me": ["notes"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", startrow=2, index=False)
    for name in ("t.parquet", "t.xlsx"):
        assert_clean(read_table(str(tmp_path / name), ["slide_id"]))


def test_a_label_merged_over_a_patients_slides_is_each_slides(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"slide_id": list("abc"), "label": ["LUAD", "", "LUSC"]}).to_excel(
            book, startrow=1, startcol=1, index=False
        )
        book.sheets["Sheet1"].merge_cells("C3:C4")
    assert list(read_table(str(tmp_path / "t.xlsx"), ["label"]).cells["label"]) == ["LUAD", "LUAD", "LUSC"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide_id,score\n007,0.5\nx,high\n", "row 3: score is 'high'"),
        ("slide_id;score\n007;1,234\n", "decimals or thousands"),
        ("slide_id,score\n007,0,5\n", "row 2 has more cells"),
        ('slide_id,score\n007,"0.5\nx,1\n', "never closed"),
        ("slide_id,score,Score \n007,1,2\n".replace("score", "SCORE"), "2 columns"),
        ("slide_id,score\n", "no rows"),
        ("slide_id,scores\n1,2\n", "Did you mean 'scores'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_or_broken_tables_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        table = read(tmp_path, text)
        table.numbers(table.require("score"))


@given(st.lists(st.text("=+-@'\",;a1 ", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5))
def test_written_text_is_no_formula_and_reads_back(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(as_csv(pd.DataFrame({"slide_id": names, "score": 1})))
    assert list(read_table(str(path), ["slide_id", "score"]).cells["slide_id"]) == names
    for cell in pd.read_csv(path, dtype=str)["slide_id"]:
        assert cell[0] not in "=+-@" or cell.lstrip("+-").isdigit()


def test_missing_markers_and_spellings():
    cells = pd.Series(["", "NA", "[Not Available]", "#N/A", "-", "none", "0"])
    assert list(is_missing(cells)) == [True] * 5 + [False] * 2
    assert one_spelling(pd.Series(["-1.0", "-1", "ne\u0301g", "n\u00e9g", "ＮÉＧ"])).nunique() == 2
    assert not is_missing(pd.Series(["+", "-"])).any()
    assert list(one_spelling(pd.Series(["LUAD", "luad", "LUAD", "1.0", "01"]))) == ["LUAD"] * 3 + ["1", "01"]


def test_patients_are_required_and_barcodes_overrule_the_table(tmp_path):
    table = read(
        tmp_path, "slide_id,case_id\nTCGA-05-4244-01Z-00-DX1,x\ntcga-05-4244-01Z-00-DX2,y\nextra,y\nz,P1\nw,p1\n"
    )
    assert list(patient_ids(table, None, table.cells["slide_id"])) == ["TCGA-05-4244"] * 3 + ["P1"] * 2
    table = read(tmp_path, CLEAN)
    with pytest.raises(InputError, match="--patient-col"):
        patient_ids(table, None, table.cells["slide_id"])
