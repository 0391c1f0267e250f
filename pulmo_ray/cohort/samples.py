"""Match a label table's rows to slides, and join them into bags."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.names import slide_id_of
from pulmo_ray.base.patients import barcodes
from pulmo_ray.base.same_patient import patient_groups
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.tasks.registry import bags_are_patients

_TCGA_SLIDE = re.compile(r"TCGA-\w\w-\w{4}-(\d\d)\w?-\w\w-(\w\w)", re.IGNORECASE)


class IdIndex:
    """Finds an id as people write it: exactly, or with a folder and extension, in another case, or as `123.0`."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._exact = set(ids)
        self._folded = defaultdict(list)
        for name in self._exact:
            self._folded[fold_spelling(name)].append(name)

    def find(self, text: str) -> str | None:
        for name in (text, slide_id_of(text)):
            if name in self._exact:
                return name
            if len(alike := self._folded.get(fold_spelling(name), [])) == 1:
                return alike[0]
        return None

    def split(self, cell: str) -> list[str]:
        """The names in a cell, which `;` joins."""
        return [cell] if self.find(cell) else [name.strip() for name in cell.split(";") if name.strip()]


@dataclass(frozen=True)
class Matched:
    """A label table's rows, matched to slides.

    `slides` has a row for each slide of each table `row`, with its `patient` and outcome.
    """

    slides: pd.DataFrame
    unmatched: pd.DataFrame
    notes: list[str]
    row_count: int = 0


def match_slides(rows: pd.DataFrame, slide_ids: Iterable[str], options: LabelOptions, where: str) -> Matched:
    """A TCGA barcode of a patient or a sample stands for its slides. A row without slides may have its patient's id."""
    ids = pd.Series(sorted(slide_ids), dtype=str)
    index, of_barcode = IdIndex(ids), ids.groupby(barcodes(ids)).agg(list).to_dict()
    pairs: list[tuple[int, str]] = []
    strays: list[dict[str, object]] = []
    for row, cell, patient in zip(rows.index, rows["slides"], rows["patient"], strict=True):
        for name in index.split(cell) if cell else [patient]:
            if not cell and options.slide_table:
                found = []
            elif slide := index.find(name):
                found = [slide]
            else:
                found = [
                    slide
                    for slide in of_barcode.get(patient, ())
                    if slide.upper().startswith(name.upper()) and len(name) in (12, 15, 16)
                ]
            pairs += [(row, slide) for slide in found]
            if not found:
                strays.append({"id": name, "row": row, "problem": "no such slide"})
    if not pairs:
        by_patient = (
            "" if any(rows["slides"]) else " If the table has only patients, link them to slides with --slide-table."
        )
        raise InputError(
            f"{where} matches no slide: it has {format_list((stray['id'] for stray in strays), 3) or 'none'}, and the "
            f"slides are {format_list(ids, 3)}. Name the column of slide ids with --slide-col.{by_patient}"
        )
    slides = pd.DataFrame(pairs, columns=["row", "slide"]).join(rows.drop(columns="slides"), on="row")
    slides = slides.drop_duplicates(["row", "slide"], ignore_index=True)
    spare = sorted(set(ids) - set(slides["slide"]))
    absent = pluralize(len(strays), "id in the table has", "ids in the table have")
    notes = [f"{absent} no slide: {format_list((stray['id'] for stray in strays), 3)}."] if strays else []
    if spare:
        notes.append(f"{pluralize(len(spare), 'slide has', 'slides have')} no row to use: {format_list(spare, 3)}.")
    unmatched = pd.DataFrame(
        [*strays, *({"id": s, "problem": "no row to use"} for s in spare)], columns=["id", "row", "problem"]
    )
    return Matched(_of_sample_type(slides, options, notes), unmatched.astype({"row": "Int64"}), notes)


def _sample_type(slide: str) -> str | None:
    if not (match := _TCGA_SLIDE.match(slide)):
        return None
    return "normal" if int(match[1]) >= 10 else "diagnostic" if match[2].upper() == "DX" else "frozen"


def _of_sample_type(slides: pd.DataFrame, options: LabelOptions, notes: list[str]) -> pd.DataFrame:
    if options.sample_type in (None, "all"):
        return slides
    kinds = slides["slide"].map(_sample_type)
    keep = kinds.isna() | (kinds == options.sample_type)
    if not keep.any():
        raise InputError(f"--sample-type {options.sample_type}: the slides are {format_list(sorted(set(kinds)))}.")
    notes.append(f"--sample-type {options.sample_type} keeps {keep.sum():,} of {len(keep):,} slides.")
    return slides[keep]


def _varying(slides: pd.DataFrame, key: str, columns: list[str]) -> list[str]:
    distinct = slides.drop_duplicates([key, *columns])[key]
    return sorted(set(distinct[distinct.duplicated()]))


def _copies(slides: pd.DataFrame, contents: Contents) -> list[pd.DataFrame]:
    """Find the groups of rows that have one file, or equal features, under several names."""
    named = slides.drop_duplicates("slide")
    hashes = named["slide"].map(lambda slide: list(contents.get(slide, ()))).explode().dropna()
    shared = hashes[hashes.duplicated(keep=False)]
    groups = {tuple(rows) for rows in shared.groupby(shared).groups.values()}
    return [named.loc[list(rows)] for rows in sorted(groups)]


def _rows_text(rows: pd.DataFrame) -> str:
    return " and ".join(f"row {row.row} ({row.slide} of {row.patient})" for row in rows.head(3).itertuples())


def namesakes(listed: pd.DataFrame, used: Iterable[str], slide_ids: Iterable[str]) -> list[str]:
    """Find the slides in use whose id the table gives to two files, or to two patients, in any of its rows.

    A store has one slide for an id, so a filter that leaves one of those rows may leave the wrong one.
    """
    index, used, owners = IdIndex(slide_ids), set(used), defaultdict(list)
    for row, cell, patient in zip(listed.index, listed["slides"], listed["patient"], strict=True):
        for name in index.split(cell):
            if (slide := index.find(name)) in used:
                owners[slide].append((row, name, patient))
    found = []
    for slide, rows in owners.items():
        if len(rows) == 1:
            continue
        table = pd.DataFrame(rows, columns=["row", "slide", "patient"])
        folders = table["slide"].str.replace("\\", "/").str.rpartition("/")[0].str.removeprefix("./")
        is_two_files = folders[folders != ""].nunique() > 1
        owner = pd.Series(patient_groups(table["patient"]))
        if is_two_files or owner.nunique() > 1:
            differing = table[~(folders if is_two_files else owner).duplicated()]
            found.append(
                f"The slide id {slide} is under two {'folders' if is_two_files else 'patients'}, in "
                f"{_rows_text(differing)}, and only one slide has that id. Correct the table; or if there are two "
                "slides, give each its own id or each hospital its own table."
            )
    return found


def conflicts(slides: pd.DataFrame, contents: Contents, options: LabelOptions) -> list[str]:
    """What would leak between folds, count a slide twice, or give one bag two outcomes."""
    found, outcome = [], list(slides.columns.difference(["row", "slide", "patient"]))
    if names := _varying(slides, "slide", outcome):
        found.append(f"Conflicting labels: these slides are in several rows that disagree: {format_list(names)}.")
    if names := _varying(slides, "slide", ["patient"]):
        rows = slides[slides["slide"] == names[0]].drop_duplicates("patient")
        found.append(f"One slide is under two patients ({len(names)} such): {_rows_text(rows)}. Correct the table.")
    if copies := _copies(slides, contents):
        under = "patients" if copies[0]["patient"].nunique() > 1 else "names"
        found.append(
            f"One slide file is under two {under} ({len(copies)} such): {_rows_text(copies[0])}. Remove the duplicate."
        )
    if bags_are_patients(options) and (names := _varying(slides, "patient", outcome)):
        found.append(
            f"Conflicting labels: the rows of these patients disagree, and cannot be one bag: {format_list(names)}."
        )
    kinds = slides.assign(kind=slides["slide"].map(_sample_type)).dropna(subset="kind")
    if options.sample_type is None and (names := _varying(kinds, "patient", ["kind"])):
        found.append(
            f"These patients have TCGA slides of mixed types ({format_list(sorted(set(kinds['kind'])))}): "
            f"{format_list(names, 3)}. Choose with --sample-type diagnostic, frozen, normal or all."
        )
    return found


def make_samples(slides: pd.DataFrame, options: LabelOptions) -> pd.DataFrame:
    """One row a bag, sorted by `sample_id`: `patient_id`, `slides` (a tuple), `row` in the table, and the outcome.

    `group` is the unit of splitting: the first of the ids that may be of this patient.
    """
    key = "patient" if bags_are_patients(options) else "row"
    bags = slides.drop_duplicates(key).set_index(key, drop=False).drop(columns="slide")
    bags["slides"] = slides.groupby(key)["slide"].agg(lambda names: tuple(sorted(set(names))))
    bags = bags.reset_index(drop=True).drop_duplicates("slides").rename(columns={"patient": "patient_id"})
    owned, taken = slides.groupby("patient")["slide"].nunique(), set(slides["slide"])
    bags["sample_id"] = [
        patient if 1 < len(names) == owned[patient] and (patient not in taken or patient in names) else ";".join(names)
        for patient, names in zip(bags["patient_id"], bags["slides"], strict=True)
    ]
    repeated = bags["sample_id"].duplicated(keep=False)
    bags.loc[repeated, "sample_id"] = bags.loc[repeated, "slides"].map(";".join)
    bags["group"] = bags["patient_id"].groupby(patient_groups(bags["patient_id"])).transform("min")
    return bags.sort_values("sample_id", ignore_index=True)
