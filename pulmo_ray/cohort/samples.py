"""Match a label table's rows to slides, and join them into bags."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import InputError, many, some
from pulmo_ray.base.names import slide_id_of
from pulmo_ray.base.patients import barcodes
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.config.cohort import LabelOptions

_OUTCOME = ["label", "time", "event"]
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
    """`slides` has a row for each slide of each table `row`, with its `patient` and outcome."""

    slides: pd.DataFrame
    unmatched: pd.DataFrame
    notes: list[str]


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
            strays += [{"id": name, "row": row, "problem": "no such slide"}] * (not found)
    if not pairs:
        by_patient = " If the table has only patients, link them to slides with --slide-table." * (
            not any(rows["slides"])
        )
        raise InputError(
            f"{where} matches no slide: it has {some((stray['id'] for stray in strays), 3) or 'none'}, and the slides "
            f"are {some(ids, 3)}. Name the column of slide ids with --slide-col.{by_patient}"
        )
    slides = pd.DataFrame(pairs, columns=["row", "slide"]).join(rows.drop(columns="slides"), on="row")
    spare = sorted(set(ids) - set(slides["slide"]))
    absent = many(len(strays), "id in the table has", "ids in the table have")
    notes = [f"{absent} no slide: {some((stray['id'] for stray in strays), 3)}."] * bool(strays)
    notes += [f"{many(len(spare), 'slide has', 'slides have')} no row to use: {some(spare, 3)}."] * bool(spare)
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
        raise InputError(f"--sample-type {options.sample_type}: the slides are {some(sorted(set(kinds)))}.")
    notes.append(f"--sample-type {options.sample_type} keeps {keep.sum():,} of {len(keep):,} slides.")
    return slides[keep]


def _varying(slides: pd.DataFrame, key: str, columns: list[str]) -> list[str]:
    distinct = slides.drop_duplicates([key, *(column for column in columns if column in slides)])[key]
    return sorted(set(distinct[distinct.duplicated()]))


def conflicts(slides: pd.DataFrame, fingerprints: Mapping[str, str], options: LabelOptions) -> list[str]:
    """What would leak between folds, or give one bag two outcomes."""
    slides = slides.assign(file=slides["slide"].map(fingerprints).fillna(slides["slide"]))
    found = []
    if names := _varying(slides, "slide", _OUTCOME):
        found.append(f"Conflicting labels: these slides are in several rows that disagree: {some(names)}.")
    if files := _varying(slides, "file", ["patient"]):
        rows = slides[slides["file"] == files[0]].drop_duplicates(["slide", "patient"])
        owners = some(f"{slide} of {patient}" for slide, patient in zip(rows["slide"], rows["patient"], strict=True))
        found.append(f"One slide file is under two patients ({len(files)} such): {owners}. Remove the duplicate.")
    if (options.time or options.bag == "patient") and (names := _varying(slides, "patient", _OUTCOME)):
        found.append(f"Conflicting labels: the rows of these patients disagree, and cannot be one bag: {some(names)}.")
    kinds = slides.assign(kind=slides["slide"].map(_sample_type)).dropna(subset="kind")
    if options.sample_type is None and (names := _varying(kinds, "patient", ["kind"])):
        found.append(
            f"These patients have TCGA slides of mixed types ({some(sorted(set(kinds['kind'])))}): {some(names, 3)}. "
            "Choose with --sample-type diagnostic, frozen, normal or all."
        )
    return found


def make_samples(slides: pd.DataFrame, options: LabelOptions) -> pd.DataFrame:
    """One row a bag, sorted by `sample_id`: `patient_id`, `slides` (a tuple), `row` in the table, and the outcome."""
    key = "patient" if options.time or options.bag == "patient" else "row"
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
    return bags.sort_values("sample_id", ignore_index=True)
