import pandas as pd
import pytest

from pulmo_ray.base.errors import InputError
from pulmo_ray.cohort.exposure import excluded, is_transductive, seen_of
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.options import IdOptions


@pytest.mark.parametrize(
    ("seen", "is_exposed"),
    [
        ({"s1_0_0": "x"}, True),
        ({"P1-other": "x"}, True),
        ({"p-001_other": "x"}, True),
        ({"renamed": "one"}, True),
        ({"s2": "x"}, True),
        ({"s10": "x", "P11-a": "y"}, False),
        ({"s1": "another hospital's", "P1-b": "y"}, False),
    ],
)
def test_whom_an_encoder_has_seen(tmp_path, seen, is_exposed):
    (labels := tmp_path / "labels.csv").write_text("slide_id,patient_id\ns1,P1\ns2,P1\n")
    tested, options = (
        pd.DataFrame({"patient_id": ["P1"], "slides": [("s1",)]}),
        CohortOptions(labels=labels, transductive=True),
    )
    assert is_transductive(tested, options, {"s1": ["one"]}, seen_of(seen.items()), "it") == is_exposed


def test_an_exclusion_that_misses_says_so(tmp_path):
    def exclude(text, *links, **options):
        (tmp_path / "table.csv").write_text(text)
        return excluded(IdOptions(**options), str(tmp_path / "table.csv"), list(map(str, links)), ["007", "008", "120"])

    assert exclude("slide_id\n7\n120")[0] == {"007", "120"}
    with pytest.raises(InputError, match="Did you mean 'person'"):
        exclude("slide_id,person\n120,a", patient_col="persn")
    assert "1 of its entries have no slide here: 999." in exclude("patient_id\n120\n999")[1]
    (manifest := tmp_path / "manifest.csv").write_text("slide_path,person\nx/007.svs,a\nx/008.svs,a\nx/120.svs,b")
    assert exclude("slide_id\n007", manifest, patient_col="person")[0] == {"007", "008"}
