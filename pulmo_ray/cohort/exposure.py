"""Which patients an encoder has seen in pretraining, and which slides keep them out of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.names import PATH_COLUMNS, slide_id_of
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, barcodes, patient_column, patient_ids
from pulmo_ray.base.records import PretrainingSlides
from pulmo_ray.base.same_patient import patient_groups, patient_key
from pulmo_ray.base.spelling import fold_spelling, is_missing
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.options import IdOptions

TRANSDUCTIVE = "Transductive: the encoder saw slides of tested patients in pretraining, without their labels."


def slides_by_patient(options: IdOptions, *urls: str | None) -> dict[str, set[str]]:
    """Every slide that the tables give each patient, with or without a label. Slide ids are folded.

    In a table without patients, each slide stands for itself.
    """
    owned: dict[str, set[str]] = defaultdict(set)
    tables = [read_clinical(url, options, *PATH_COLUMNS) for url in urls if url]
    for name in filter(None, [options.slide_col, options.patient_col]):
        if not any(table.find(name) for table in tables):
            tables[0].require(name)
    for table in tables:
        column = table.find(*filter(None, [options.slide_col]), *SLIDE_COLUMNS, *PATH_COLUMNS)
        slides = table.cells[column] if column else pd.Series("", table.cells.index)
        named = patient_column(table, options.patient_col and table.find(options.patient_col)) or column
        named = named or table.require("patient_id", remedy="Name it with --patient-col.")
        known = ~is_missing(table.cells[named])
        for patient, cell in zip(patient_ids(table.rows(known), named, slides[known]), slides[known], strict=True):
            owned[patient] |= {_key(name) for name in cell.split(";") if name.strip()}
    return owned


def _key(name: str) -> str:
    return fold_spelling(slide_id_of(name.strip()))


def _barcodes(ids: Iterable[str]) -> frozenset[str]:
    return frozenset(barcodes(pd.Series(list(ids), dtype=str)).dropna())


def seen_of(fingerprints: Iterable[tuple[str, str]]) -> PretrainingSlides:
    """Record the slides that an encoder saw, from their ids and fingerprints."""
    ids, contents = map(frozenset, zip(*fingerprints, strict=True))
    return PretrainingSlides(slides=frozenset(map(fold_spelling, ids)), fingerprints=contents, barcodes=_barcodes(ids))


def _names_in(slide_id: str) -> set[str]:
    """List the names that a slide's id may contain.

    `s1_0_0` may be a patch of the slide `s1`, and `p1-a` a slide of the patient `P001`.
    """
    key = patient_key(slide_id)
    return {key.name, *key.aliases}


def _names_of(patients: Iterable[str], owned: Mapping[str, set[str]]) -> dict[str, set[str]]:
    """For each patient, every id in the tables that may be theirs."""
    ids = list(dict.fromkeys([*patients, *owned]))
    groups = dict(zip(ids, patient_groups(ids).tolist(), strict=True))
    members = defaultdict(set)
    for name, group in groups.items():
        members[group].add(name)
    return {patient: members[groups[patient]] for patient in patients}


def _slides_in_tables(names: Iterable[str], owned: Mapping[str, set[str]]) -> set[str]:
    return {slide for name in names for slide in owned.get(name, ())}


def slides_of(patients: Iterable[str], owned: Mapping[str, set[str]], slide_ids: Iterable[str]) -> set[str]:
    """The patients' slides: those whose id is, or begins with, the patient's or that of a slide in the tables."""
    names = set[str]().union(*_names_of(list(patients), owned).values())
    wanted = {patient_key(name).name for name in names | _slides_in_tables(names, owned)}
    return {name for name in slide_ids if not wanted.isdisjoint(_names_in(name))}


def excluded(options: IdOptions, url: str, links: list[str], slide_ids: list[str]) -> tuple[set[str], list[str]]:
    """The slides that a table of patients or slides keeps out, and notes. `links` are more tables that join the two."""
    owned = slides_by_patient(options, url, *links)
    lenient = {name: getattr(options, name) for name in ("slide_col", "patient_col")}
    table = read_clinical(url, options)
    listed = slides_by_patient(IdOptions(**{k: v for k, v in lenient.items() if v and table.find(v)}), url)
    named = set().union(*listed.values())
    # Whoever owns a slide that is named is kept out whole.
    found = slides_of([*listed, *(patient for patient, own in owned.items() if own & named)], owned, slide_ids)
    present = set[str]().union(*map(_names_in, slide_ids))
    absent = [p for p in listed if present.isdisjoint(patient_key(name).name for name in {p, *owned[p]})]
    if not found:
        raise InputError(
            f"--exclude {url} matches no slide: it has {format_list(listed, 3)}, and the slides are "
            f"{format_list(slide_ids, 3)}. Link them with --slide-table, or leave out --exclude."
        )
    notes = [f"--exclude keeps out {len(found):,} of {len(slide_ids):,} slides."]
    notes += [f"{len(absent):,} of its entries have no slide here: {format_list(absent, 3)}."] if absent else []
    if not links and not options.patient_col and not table.find(*PATIENT_COLUMNS):
        notes.append("It has no patient column, so their other slides stay in. Name one with --patient-col.")
    return found, notes


def is_transductive(
    tested: pd.DataFrame, options: CohortOptions, contents: Contents, seen: PretrainingSlides | None, encoder: str
) -> bool:
    """Whether the encoder saw a patient of the `tested` samples, which is refused unless the options allow it.

    A slide at hand is known by its content, since two hospitals may share ids. Any other, or a patch of one, is
    known by its id, as in `slides_of`.
    """
    if seen is None:
        return False
    owned = slides_by_patient(options, options.labels, options.slide_table)
    is_seen = {fold_spelling(name): not seen.fingerprints.isdisjoint(hashes) for name, hashes in contents.items()}

    at_hand = seen.slides & is_seen.keys()
    # Where an id is of two different slides, the ids are another hospital's, and their stems say nothing.
    is_ours = all(is_seen[slide] for slide in at_hand)
    elsewhere = seen.slides - at_hand
    named = set[str]().union(*map(_names_in, elsewhere))
    public = {key.name for key in map(patient_key, seen.slides) if key.archive}
    names, exposed = _names_of(list(tested["patient_id"]), owned), set()
    for patient, slides in zip(tested["patient_id"], tested["slides"], strict=True):
        own = {*map(fold_spelling, slides), *_slides_in_tables(names[patient], owned)}
        keys = {patient_key(name).name for name in own | names[patient]}
        is_named = not named.isdisjoint(keys) if is_ours else not elsewhere.isdisjoint(own)
        if is_named or not public.isdisjoint(keys) or any(is_seen.get(slide) for slide in own):
            exposed.add(patient)
    if exposed and not options.transductive:
        raise InputError(
            f"{encoder} was pretrained on slides of {pluralize(len(exposed), 'patient')} who would be tested: "
            f"{format_list(sorted(exposed), 3)}. Pretrain with --exclude, or accept that with --transductive."
        )
    return bool(exposed)


def public_pretraining_notes(samples: pd.DataFrame, encoder: str, archives: Iterable[str]) -> list[str]:
    """Say if the samples are from a public archive that the encoder's makers pretrained it on."""
    sources = [
        {patient_key(name).archive for name in (patient, *slides)}
        for patient, slides in zip(samples["patient_id"], samples["slides"], strict=True)
    ]
    counts = {archive: sum(archive in own for own in sources) for archive in archives}
    return [
        f"{encoder} was pretrained on {archive}, which {count:,} of these {len(samples):,} samples are from. It may "
        "have seen their slides, so the score can be higher than on new patients."
        for archive, count in counts.items()
        if count
    ]
