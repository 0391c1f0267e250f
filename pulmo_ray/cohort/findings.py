"""What is wrong with a label table, before any model is trained on it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import format_list, pluralize
from pulmo_ray.base.records import INKED
from pulmo_ray.cohort.labels import read_labels, site_of
from pulmo_ray.cohort.samples import conflicts, match_slides, namesakes
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.tasks.registry import bags_are_patients, kind_of_options

# Cramér's V from which a model may well learn the source in place of the label.
_STRONG, _SIGNIFICANT, _SHUFFLES = 0.3, 0.01, 999


class LabelCheck:
    """Reads the table at once, so that a fault in it is found before any slide is opened."""

    def __init__(self, url: str, options: LabelOptions, slide_ids: list[str]) -> None:
        self._options = options
        labels = read_labels(url, options)
        if not options.outcome and (usual := labels.table.find("label", "diagnosis")):
            self._options = options.model_copy(update={"target": usual})
            labels = read_labels(url, self._options)
        self._notes = labels.notes
        self._sites = site_of(labels.table, labels.rows["patient"])
        self._matched = match_slides(labels.rows, slide_ids, options, url)
        self._namesakes = namesakes(labels.listed, self._matched.slides["slide"], slide_ids)

    def findings(self, checked: pd.DataFrame) -> Iterator[tuple[str, str]]:
        """Kind and text. `checked` is the table of slides."""
        slides, facts = self._matched.slides, checked.drop_duplicates("slide_id").set_index("slide_id")
        yield from (("labels", note) for note in [*self._notes, *self._matched.notes])
        contents = {slide: [fingerprint] for slide, fingerprint in facts["fingerprint"].dropna().items()}
        yield from (("conflict", text) for text in self._namesakes + conflicts(slides, contents, self._options))
        if (kind := kind_of_options(self._options)) is None:
            yield "labels", "Name the label column with --target to check it for conflicts and confounding."
            return
        slides, outcome = slides.assign(stratum=kind.strata(slides)), kind.columns[-1]
        mixed = slides.groupby("patient")[outcome].nunique() > 1
        if not bags_are_patients(self._options) and mixed.any():
            yield (
                "conflict",
                (
                    f"Conflicting labels within {pluralize(mixed.sum(), 'patient')}: "
                    f"{format_list(mixed.index[mixed])}. That is right only if the label is of the slide."
                ),
            )
        sources = {
            "scanner": slides["slide"].map(facts["scanner"]),
            "scale": slides["slide"].map(np.log2(facts["mpp"].astype(float)).round()),
            "pen marks": slides["slide"].map(facts["ink"].dropna() >= INKED),
        } | ({} if self._sites is None else {"site": slides["row"].map(self._sites)})
        for name, source in sources.items():
            table = slides.assign(source=source).dropna(subset="source").drop_duplicates("patient")
            strength, p = association(table["stratum"], table["source"])
            if strength >= _STRONG and p <= _SIGNIFICANT:
                yield (
                    "confounding",
                    (
                        f"The {outcome} is confounded with {name} (Cramér's V {strength:.2f}, p {p:.3f}): a model can "
                        "score well by learning that instead. Evaluate within each, or hold them out with --holdout-by."
                    ),
                )


def association(first: pd.Series, second: pd.Series) -> tuple[float, float]:
    """Cramér's V, and its p by shuffling, which holds for the small counts that many sites give."""
    (rows, _), (columns, kinds) = pd.factorize(first), pd.factorize(second)
    expected = np.outer(np.bincount(rows), np.bincount(columns)) / max(len(rows), 1)
    if min(expected.shape) < 2:
        return 0.0, 1.0

    def chi_squared(rows: np.ndarray) -> float:
        counts = np.bincount(rows * len(kinds) + columns, minlength=expected.size).reshape(expected.shape)
        return float(((counts - expected) ** 2 / expected).sum())

    rng, observed = np.random.default_rng(0), chi_squared(rows)
    as_large = sum(chi_squared(rng.permutation(rows)) >= observed - 1e-9 for _ in range(_SHUFFLES))
    return float(np.sqrt(observed / len(rows) / (min(expected.shape) - 1))), (1 + as_large) / (1 + _SHUFFLES)
