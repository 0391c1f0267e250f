"""Cut-offs, measurements and dates, as clinicians type them."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.conditions import apply_conditions
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.tasks.registry import kind_of_options


def table_of(url="t.csv", **columns):
    return Table(url, pd.DataFrame(columns, dtype=str).rename(lambda row: row + 2))


def read(table, notes=None, **options):
    options = LabelOptions(**options)
    return kind_of_options(options).read_outcomes(table, options, [] if notes is None else notes, False)


PD_L1 = ["<1%", "0", "0,5", "1", "1-49%", "49 %", "50 %", "≥50%", ">89", "90+", "100", "QNS"]


@pytest.mark.parametrize("middle", [">=1,<50", "1-49", "1..49%", "≥1%,<50%"])
def test_cut_offs(middle):
    labels = read(table_of(x=PD_L1), target="x", classes=["none=<1", f"low={middle}", "high=>=50"])["label"]
    assert list(labels.fillna("")) == ["none"] * 3 + ["low"] * 3 + ["high"] * 5 + [""]


@pytest.mark.parametrize("value", ["1-49%", "<50", ">20", "<=30"])
def test_a_value_that_straddles_a_cut_off_is_named_unless_a_class_names_it(value):
    table = table_of(x=["5", "70", value])
    with pytest.raises(InputError, match=f"row 4: x is '{value}': that straddles"):
        read(table, target="x", classes=["low=<30", "high=>=30"])
    if value == "1-49%":
        assert list(read(table, target="x", classes=["low=<30,1-49%", "high=>=50"])["label"]) == ["low", "high", "low"]


def test_labels_that_look_like_bounds_stay_labels():
    assert list(read(table_of(x=["0", "1+", "2+", "3+"]), target="x", classes=["a=0,1+", "b=2+,3+"])["label"]) == [
        *"aabb"
    ]
    groups = table_of(x=["<1%", "1-49%", ">=50%"])
    assert list(read(groups, target="x", classes=["a=<1%,1-49%", "b=>=50%"])["label"]) == [*"aab"]
    assert list(read(groups, target="x", classes=["<1%", ">=50%"])["label"].dropna()) == ["<1%", ">=50%"]


def test_numbers_and_bounds():
    notes = []
    values = read(table_of(x=["<1%", "2,5", "50 %", ">89", "−3", ">0", "n/a"]), notes, target="x", kind="regression")
    np.testing.assert_array_equal(values["label"], [1, 2.5, 50, 89, -3, 0, np.nan])
    assert "In 3 rows, x is a bound" in notes[1]
    with pytest.raises(InputError, match="row 3: x is '1-49': that is a range"):
        read(table_of(x=["4", "1-49"]), target="x", kind="regression")


def test_excels_percent_cells_are_fractions():
    cells = ["<1%", "0.07", "0.5", "1"]
    assert list(read(table_of("t.xlsx", x=cells), target="x", kind="regression")["label"]) == [1, 7, 50, 100]
    with pytest.raises(InputError, match="fractions or percentages"):
        read(table_of(x=cells), target="x", kind="regression")
    assert list(read(table_of(x=cells[1:]), target="x", classes=["a=<50%", "b=>=50%"])["label"]) == [*"abb"]


def test_a_measurement_is_refused_as_classes_with_both_remedies():
    with pytest.raises(InputError, match=r"--kind regression.*--classes"):
        read(table_of(x=range(30)), target="x")
    assert read(table_of(x=range(30)), target="x", kind="classification")["label"].nunique() == 30


def test_a_condition_takes_bounds_that_it_can_decide():
    table = table_of(age=["40", ">89", "61"])
    assert list(apply_conditions(table, ["age>=50"], []).cells["age"]) == [">89", "61"]
    with pytest.raises(InputError, match="may or may not"):
        apply_conditions(table, ["age<95"], [])


SPELLINGS = ["%Y-%m-%d", "%Y-%m-%d 00:00:00", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y"]
SPELLINGS += ["%d-%b-%y", "%d %B %Y", "%B %d, %Y", "%m/%d/%Y 9:30 AM", "%Y-%m-%dT10:00:00Z", "Excel"]


@given(st.sampled_from(SPELLINGS), st.dates(date(1995, 1, 1), date(2020, 1, 1)), st.integers(0, 2000))
def test_dates_in_any_spelling_give_the_same_days(spelling, start, days):
    def spelt(day):
        return str((day - date(1899, 12, 30)).days) if spelling == "Excel" else day.strftime(spelling)

    starts = [start, date(2011, 3, 25), date(2011, 3, 4)]
    ends = [spelt(start + timedelta(days)), spelt(date(2011, 4, 1)), ""]
    found = read(table_of(a=map(spelt, starts), b=ends, died=[1, 0, 1]), time="b", start="a")
    np.testing.assert_array_equal(found["time"], [days, 7, np.nan])


@pytest.mark.parametrize(
    ("starts", "ends", "cause"),
    [
        (["01/02/2020", "03/04/2020"], ["05/06/2021", "07/08/2021"], "whether day or month comes first"),
        (["13/02/2020", "02/13/2020"], ["2021-01-01"] * 2, "the other way round"),
        (["2020-01-01"] * 2, ["2021-01-01", "2019-12-31"], "row 3: b is '2019-12-31': that is before its a"),
        (["2020-01-01"] * 2, ["2021-01-01", "March 2021"], "not a whole date"),
        (["2020-01-01"] * 2, ["2021-01-01", "2021-02-30"], "not a whole date"),
        (["2020-01-01"] * 2, ["12", "30.5"], "not a whole date"),
        (["2020-01-01"] * 2, ["2021-01-01", "9999-12-31"], "cannot be a real date"),
    ],
)
def test_unclear_dates_are_refused(starts, ends, cause):
    with pytest.raises(InputError, match=cause):
        read(table_of(a=starts, b=ends, died=[1, 0]), time="b", start="a")


def test_dates_of_death_and_last_contact():
    table = table_of(a=["2020-01-01"] * 2, b=["2020-01-11", ""], c=["", "2020-02-01"])
    assert read(table, time="b", start="a", last_contact="c").values.tolist() == [[10, 1], [31, 0]]
    with pytest.raises(InputError, match=r"holds dates.*--start"):
        read(table, time="b")
