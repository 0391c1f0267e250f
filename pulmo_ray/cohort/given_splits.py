"""Splits that users bring: our own, and those of CLAM, STAMP, Patho-Bench and PulmoFoundation."""

import json
import re
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.names import base_name
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS
from pulmo_ray.base.same_patient import describe_groups
from pulmo_ray.base.spelling import fold_spelling, is_missing, key_of
from pulmo_ray.base.tables import Table, read_table
from pulmo_ray.cohort.samples import IdIndex
from pulmo_ray.cohort.splits import SPELL_APART, with_validation
from pulmo_ray.config.cohort import SplitOptions
from pulmo_ray.config.options import IdOptions

_ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
Roles = list[tuple[str, str]]  # Ids with their roles.


@dataclass(frozen=True)
class Fold:
    roles: Roles
    of_patients: bool = False


def read_splits(samples: pd.DataFrame, options: SplitOptions, ids: IdOptions) -> tuple[pd.DataFrame, list[str]]:
    """Read the user's own split. In a fold without test rows, the validation rows are the test."""
    url = options.splits
    assert url
    parts, unknown = [], set[str]()
    for number, fold in enumerate(_folds(url, ids)):
        rows = _samples_of(fold, samples, unknown)
        if rows.empty:
            raise InputError(
                f"{url} matches no sample: it has {format_list(sorted(unknown), 3)}, not {samples['sample_id'][0]}."
            )
        spread = rows["role"].groupby(rows["sample"].map(samples["patient_id"])).nunique()
        if len(shared := spread.index[spread > 1]):
            raise InputError(
                f"{url}: in fold {number}, {pluralize(len(shared), 'patient is', 'patients are')} in more than one of "
                f"train, val and test, which leaks: {format_list(shared)}. Split by patient, or leave out --splits."
            )
        spanning = rows["role"].groupby(rows["sample"].map(samples["group"])).transform("nunique") > 1
        if spanning.any():
            alike = describe_groups(rows["sample"][spanning].map(samples["patient_id"]))
            raise InputError(
                f"{url}: in fold {number}, these ids have different roles, which leaks if they are of one patient: "
                f"{format_list(alike, 3)}. {SPELL_APART}"
            )
        roles = rows.set_index("sample")["role"]
        roles = roles if any(role == "test" for _, role in fold.roles) else roles.replace("val", "test")
        if absent := {"train", "test"} - set(roles):
            raise InputError(f"{url}: fold {number} has no {max(absent)} row that is among the labelled slides.")
        parts.append(with_validation(samples, roles, number, options.seed))
    splits = pd.concat(parts, ignore_index=True)
    unused = samples["sample_id"].drop(splits["sample"].unique())
    notes = []
    if unknown:
        count = pluralize(len(unknown), "id in the split has", "ids in the split have")
        notes.append(f"{count} no sample: {format_list(sorted(unknown), 3)}.")
    if len(unused):
        notes.append(
            f"{pluralize(len(unused), 'sample is', 'samples are')} not in the split: {format_list(unused, 3)}."
        )
    return splits, notes


def _samples_of(fold: Fold, samples: pd.DataFrame, unknown: set[str]) -> pd.DataFrame:
    """Unless the file says that its ids are patients', they are of whichever kind matches most of them."""
    readings = []
    for columns in [["patient_id"]] if fold.of_patients else [["slides", "sample_id"], ["patient_id"]]:
        owners: dict[str, list[int]] = {}
        for named in (samples[column].explode() for column in columns):
            owners |= pd.Series(named.index).groupby(named.to_numpy()).agg(list).to_dict()
        index = IdIndex(owners)
        readings.append(
            [
                (name, owners.get(index.find(name) or "", []), role)
                for cell, role in fold.roles
                for name in index.split(cell)
            ]
        )
    best = max(readings, key=lambda reading: sum(bool(rows) for _, rows, _ in reading))
    unknown.update(name for name, rows, _ in best if not rows)
    return pd.DataFrame(
        [(row, role) for _, rows, role in best for row in rows], columns=["sample", "role"]
    ).drop_duplicates()


def _number(text: str) -> tuple[int, str]:
    """Sorts fold 2 before fold 10."""
    return int(re.sub(r"\D", "", text) or 0), text


def _folds(url: str, ids: IdOptions) -> list[Fold]:
    if storage.stat(url) is None:
        files = [f.url for f in storage.list_files(url) if re.fullmatch(r"splits_\d+\.csv", base_name(f.url))]
        if not files:
            raise InputError(f"{url} is neither a file nor a folder of splits_<k>.csv. Check the path.")
        return [fold for file in sorted(files, key=lambda file: _number(base_name(file))) for fold in _folds(file, ids)]
    if url.lower().endswith(".json"):
        try:
            splits = json.loads(storage.read(url))["splits"]
            return [
                Fold([(str(name), r) for r in ("train", "test") for name in s[f"{r}_patients"]], True) for s in splits
            ]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{url} is not STAMP's splits.json ({error!r}).") from error
    table = read_table(
        url, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, ids.slide_col, ids.patient_col, *_ROLES, "fold", "role", "split"]
    )
    if table.find("train", "training"):
        return [Fold(_by_columns(table))]
    slides = table.find("sample_id", *filter(None, [ids.slide_col]), *SLIDE_COLUMNS)
    names = table.texts(slides or table.require(*filter(None, [ids.patient_col]), *PATIENT_COLUMNS))
    return [Fold(roles, of_patients=not slides) for roles in _by_rows(table, names)]


def _by_rows(table: Table, names: pd.Series) -> list[Roles]:
    if numbered := [column for column in table.cells if re.fullmatch(r"(fold|split)\d+", key_of(column))]:
        return [_with_roles(table, names, column) for column in sorted(numbered, key=_number)]
    columns = list(filter(None, map(table.find, ("role", "split", "set", "fold")))) or [table.require("fold")]
    role = next((column for column in columns if table.cells[column].map(key_of).isin(_ROLES).any()), None)
    fold = next((column for column in reversed(columns) if column != role), None)
    if fold is None:
        return [_with_roles(table, names, columns[0])]
    keys = table.cells[fold].map(fold_spelling).mask(is_missing(table.cells[fold]))
    table.refuse(keys.str.startswith("-", na=False), fold, "leave the cell empty for a row that is in no fold")
    values = sorted(set(keys.dropna()), key=_number)
    if role is None:
        known = list(zip(names[keys.notna()], keys.dropna(), strict=True))
        return [[(name, "test" if key == value else "train") for name, key in known] for value in values]
    if len(values) > 1 and names.is_unique:
        raise InputError(
            f"{table.url} has both {fold} and {role} with each id once, so it is unclear what a fold trains on. "
            "Keep one of the two columns, or list every id in every fold."
        )
    return [_with_roles(table.rows(keys == value), names[keys == value], role) for value in values]


def _with_roles(table: Table, names: pd.Series, column: str) -> Roles:
    roles = table.cells[column].map(key_of).map(_ROLES)
    table.refuse(roles.isna() & ~is_missing(table.cells[column]), column, "write train, val or test")
    return list(zip(names[roles.notna()], roles.dropna(), strict=True))


def _by_columns(table: Table) -> Roles:
    """CLAM's two forms: a column of ids for each role, or a column of booleans beside the ids."""
    columns = {_ROLES[key_of(name)]: table.cells[name] for name in table.cells if key_of(name) in _ROLES}
    fold: Roles = []
    for role, cells in columns.items():
        is_flag = columns["train"].str.casefold().isin(["true", "false"]).all()
        names = table.cells.iloc[:, 0][cells.str.casefold() == "true"] if is_flag else cells[~is_missing(cells)]
        fold += [(name, role) for name in names]
    return fold
