"""Splits that users bring: our own, and those of CLAM, STAMP, Patho-Bench and PulmoFoundation."""

import json
import re

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.names import base_name
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS
from pulmo_ray.base.tables import Table, fold_spelling, is_missing, key_of, read_table
from pulmo_ray.cohort.samples import IdIndex
from pulmo_ray.cohort.splits import with_validation
from pulmo_ray.config.cohort import SplitOptions
from pulmo_ray.config.options import IdOptions

_ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
Fold = list[tuple[str, str]]  # Ids with their roles.


def read_splits(samples: pd.DataFrame, options: SplitOptions, ids: IdOptions) -> tuple[pd.DataFrame, list[str]]:
    """Ids may be those of samples, slides or patients. Without test rows, the validation rows are the test."""
    url = options.splits
    assert url
    owners: dict[str, list[int]] = {}
    for column in ("patient_id", "slides", "sample_id"):  # The more specific meaning of an id wins.
        named = samples[column].explode()
        owners |= pd.Series(named.index).groupby(named.to_numpy()).agg(list).to_dict()
    index, parts, unknown = IdIndex(owners), [], set()
    for number, fold in enumerate(_folds(url, ids)):
        pairs = []
        for cell, role in fold:
            for name in index.split(cell):
                if found := index.find(name):
                    pairs += [(sample, role) for sample in owners[found]]
                else:
                    unknown.add(name)
        if not pairs:
            raise InputError(
                f"{url} matches no sample: it has {some(sorted(unknown), 3)}, not {samples['sample_id'][0]}."
            )
        rows = pd.DataFrame(pairs, columns=["sample", "role"]).drop_duplicates()
        spread = rows["role"].groupby(rows["sample"].map(samples["patient_id"])).nunique()
        if len(shared := spread.index[spread > 1]):
            raise InputError(
                f"{url}: in fold {number}, {len(shared)} patients are in more than one of train, val and test, which "
                f"leaks: {some(shared)}. Split by patient, or leave out --splits."
            )
        roles = rows.set_index("sample")["role"]
        parts.append(
            with_validation(
                samples, roles if "test" in set(roles) else roles.replace("val", "test"), number, options.seed
            )
        )
    splits = pd.concat(parts, ignore_index=True)
    unused = samples["sample_id"].drop(splits["sample"].unique())
    notes = [f"{len(unknown):,} ids in the split have no sample: {some(sorted(unknown), 3)}."] * bool(unknown)
    return splits, notes + [f"{len(unused):,} samples are not in the split: {some(unused, 3)}."] * bool(len(unused))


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
            return [[(str(name), role) for role in ("train", "test") for name in s[f"{role}_patients"]] for s in splits]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{url} is not STAMP's splits.json ({error!r}).") from error
    table = read_table(
        url, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, ids.slide_col, ids.patient_col, *_ROLES, "fold", "role", "split"]
    )
    if table.find("train", "training"):
        return [_by_columns(table)]
    given = [name for name in (ids.slide_col, ids.patient_col) if name]
    names = table.texts(table.require("sample_id", *given, *SLIDE_COLUMNS, *PATIENT_COLUMNS))
    if numbered := [column for column in table.cells if re.fullmatch(r"(fold|split)\d+", key_of(column))]:
        return [_with_roles(table, names, column) for column in sorted(numbered, key=_number)]
    role, fold = table.find("role", "split", "set"), table.find("fold")
    if role and not fold:
        return [_with_roles(table, names, role)]
    keys = table.texts(fold := table.require("fold")).map(fold_spelling)
    if not role and keys.isin(_ROLES).any():
        return [_with_roles(table, names, fold)]
    values = sorted(set(keys), key=_number)
    if role:
        return [_with_roles(table.rows(keys == value), names[keys == value], role) for value in values]
    return [
        [(name, "test" if key == value else "train") for name, key in zip(names, keys, strict=True)] for value in values
    ]


def _with_roles(table: Table, names: pd.Series, column: str) -> Fold:
    roles = table.cells[column].map(key_of).map(_ROLES)
    table.refuse(roles.isna() & ~is_missing(table.cells[column]), column, "write train, val or test")
    return list(zip(names[roles.notna()], roles.dropna(), strict=True))


def _by_columns(table: Table) -> Fold:
    """CLAM's two forms: a column of ids for each role, or a column of booleans beside the ids."""
    columns = {_ROLES[key_of(name)]: table.cells[name] for name in table.cells if key_of(name) in _ROLES}
    fold: Fold = []
    for role, cells in columns.items():
        is_flag = columns["train"].str.casefold().isin(["true", "false"]).all()
        names = table.cells.iloc[:, 0][cells.str.casefold() == "true"] if is_flag else cells[~is_missing(cells)]
        fold += [(name, role) for name in names]
    return fold
