"""Which patients an encoder has seen in pretraining, and which slides keep them out of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import pandas as pd

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.names import slide_id_of
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, barcodes, find_column, patient_ids
from pulmo_ray.base.records import Seen
from pulmo_ray.base.tables import fold_spelling, is_missing
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.options import IdOptions

TRANSDUCTIVE = "Transductive: the encoder saw slides of tested patients in pretraining, without their labels."


def slides_by_patient(options: IdOptions, *urls: str | None) -> dict[str, set[str]]:
    """Every slide that the tables give each patient, with or without a label. Both kinds of id are folded."""
    owned: dict[str, set[str]] = defaultdict(set)
    for table in (read_clinical(url, options) for url in urls if url):
        column = table.find(*filter(None, [options.slide_col]), *SLIDE_COLUMNS, "path")
        slides = table.cells[column] if column else pd.Series("", table.cells.index)
        named = table.find(*filter(None, [options.patient_col]), *PATIENT_COLUMNS) or column
        named = named or find_column(table, options.patient_col or "patient_id", ())
        known = ~is_missing(table.cells[named])
        for patient, cell in zip(patient_ids(table.rows(known), named, slides[known]), slides[known], strict=True):
            owned[fold_spelling(patient)] |= {_key(name) for name in cell.split(";") if name.strip()}
    return owned


def _key(name: str) -> str:
    return fold_spelling(slide_id_of(name.strip()))


def _barcodes(ids: Iterable[str]) -> frozenset[str]:
    return frozenset(barcodes(pd.Series(list(ids), dtype=str)).dropna())


def seen_of(fingerprints: Iterable[tuple[str, str]]) -> Seen:
    """From slide ids with their fingerprints."""
    ids, contents = map(frozenset, zip(*fingerprints, strict=True))
    return Seen(slides=frozenset(map(fold_spelling, ids)), fingerprints=contents, barcodes=_barcodes(ids))


def slides_of(patients: Iterable[str], owned: Mapping[str, set[str]], slide_ids: Iterable[str]) -> set[str]:
    """The patients' slides: by the tables, or because a slide's id is, or begins with, its patient's."""
    wanted = set(map(fold_spelling, patients))
    listed = {slide for patient in wanted for slide in owned.get(patient, ())}

    def is_theirs(key: str) -> bool:
        return key in listed or any(key[: gap.start()] in wanted for gap in re.finditer(r"[\W_]|$", key))

    return {name for name in slide_ids if is_theirs(fold_spelling(name))}


def is_transductive(
    tested: pd.DataFrame, options: CohortOptions, fingerprints: Mapping[str, str], seen: Seen | None, encoder: str
) -> bool:
    """Whether the encoder saw a patient of the `tested` samples, which is refused unless the options allow it.

    A slide at hand is known by its content, since two hospitals may share ids; any other, by its id.
    """
    if seen is None:
        return False
    owned = slides_by_patient(options, options.labels, options.slide_table)
    contents = {fold_spelling(name): content for name, content in fingerprints.items()}

    def was_seen(slide: str) -> bool:
        return contents[slide] in seen.fingerprints if slide in contents else slide in seen.slides

    exposed = {
        patient
        for patient, slides in zip(tested["patient_id"], tested["slides"], strict=True)
        if patient in seen.barcodes
        or any(map(was_seen, {*map(fold_spelling, slides), *owned.get(fold_spelling(patient), ())}))
    }
    if exposed and not options.transductive:
        raise InputError(
            f"{encoder} was pretrained on slides of {len(exposed):,} patients who would be tested: "
            f"{some(sorted(exposed), 3)}. Pretrain with --exclude, or accept that with --transductive."
        )
    return bool(exposed)
