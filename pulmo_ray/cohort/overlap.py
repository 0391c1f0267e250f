"""Whether two sets of samples share a slide or a patient. Callers only choose whether to refuse or to note it."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import format_list, pluralize
from pulmo_ray.base.same_patient import patient_key
from pulmo_ray.base.spelling import fold_spelling

# For each slide id, the hashes by which its content is known.
Contents = Mapping[str, Collection[str]]
_MOST_DIGITS = 10


def hash_patient(salt: str, text: str) -> str:
    return hashlib.sha256(f"{salt}:{fold_spelling(text)}".encode()).hexdigest()[:32]


def patient_marks(salt: str, patient_id: str) -> set[str]:
    """Hash an id, so that it can be known again in any spelling without being stored."""
    return {hash_patient(salt, text) for text in (patient_id, *patient_key(patient_id).marks)}


def _respellings(patient_id: str) -> list[str]:
    """List the usual spellings of an id. Models of version 1 hold a hash of just one."""
    key = patient_key(patient_id)
    if key.archive == "TCGA":
        return [f"TCGA-{key.name[-6:-4]}-{key.name[-4:]}"]
    if not (match := re.fullmatch(r"(.*?)[\W_]*0*(\d+)", patient_id)):
        return []
    gaps = ("", "-", "_", " ", ".")
    return [f"{match[1]}{gap}{match[2].zfill(digits)}" for gap in gaps for digits in range(1, _MOST_DIGITS + 1)]


@dataclass(frozen=True)
class Roster:
    """The patients and slides of a set of samples, as hashes."""

    patients: Collection[str]
    contents: Collection[str] = ()
    salt: str = ""

    @classmethod
    def of(cls, patient_ids: Iterable[str], contents: Iterable[str] = ()) -> "Roster":
        return cls({mark for name in set(patient_ids) for mark in patient_marks("", name)}, set(contents))

    def has_patient(self, patient_id: str) -> bool:
        texts = [patient_id, *patient_key(patient_id).probes, *(_respellings(patient_id) if self.salt else ())]
        return any(hash_patient(self.salt, text) in self.patients for text in texts)


@dataclass(frozen=True)
class Overlap:
    """What some samples share with a roster.

    Attributes:
        slides: Slides with the same file or the same features.
        public_ids: Patients with the same TCGA or CPTAC id.
        ids: Other patients whose id matches. They are the same people, unless two hospitals' ids merely coincide.
    """

    slides: list[str]
    public_ids: list[str]
    ids: list[str]

    def describe(self, ids_coincide: bool = False) -> str | None:
        """Name the surest sign that the samples are not new, if there is one."""
        if self.slides:
            return f"{pluralize(len(self.slides), 'slide')}, by their content: {format_list(self.slides, 3)}"
        if self.public_ids:
            archive = "TCGA barcode" if patient_key(self.public_ids[0]).archive == "TCGA" else "CPTAC id"
            return f"{pluralize(len(self.public_ids), 'patient')}, by {archive}: {format_list(self.public_ids, 3)}"
        if self.ids and not ids_coincide:
            return f"{pluralize(len(self.ids), 'patient')}, by their ids: {format_list(self.ids, 3)}"
        return None

    @property
    def is_certain(self) -> bool:
        return bool(self.slides or self.public_ids)


def contents_of(samples: pd.DataFrame, contents: Contents) -> dict[str, Collection[str]]:
    """Select the slides of these samples."""
    return {slide: contents[slide] for bag in samples["slides"] for slide in bag if slide in contents}


def find_overlap(roster: Roster, patient_ids: Iterable[str], contents: Contents | None = None) -> Overlap:
    slides = [slide for slide, hashes in (contents or {}).items() if any(h in roster.contents for h in hashes)]
    patients = [name for name in sorted(set(patient_ids)) if roster.has_patient(name)]
    public = [name for name in patients if patient_key(name).archive]
    return Overlap(sorted(slides), public, [name for name in patients if not patient_key(name).archive])
