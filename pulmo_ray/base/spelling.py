"""One key for the many ways in which people type a name, a value, or no value."""

import re
import unicodedata

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, suggest

_WHOLE = re.compile(r"^(-?\d+)[.,]0+$")
_MISSING = re.compile(
    r"|na|n/a|n\.a\.?|#n/a|<na>|nan|null|missing|unknown|not (available|applicable|reported|evaluated|assessed|done)"
    r"|n/d|\?|\.|'?--+|[–—]|\[[a-z ]+\]|#[a-z/0]+[!?]",
    re.IGNORECASE,
)
# What a laboratory writes in place of a result.
_NO_RESULT = re.compile(
    r"(results? )?(pending|awaited|outstanding)|awaiting( results?)?|in progress|tb[dc]|to be (determined|confirmed)"
    r"|qns|q\.n\.s|quantity not sufficient"
    r"|(insufficient|inadequate|no) (tissue|material|sample|dna|cells|results?|data)"
    r"|not (tested|performed|known|determined|evaluable|assessable|recorded|specified|stated|sequenced|run|requested)"
    r"|untested|unavailable|unk|n\.?d|(test|assay|qc) fail(ed|ure)?|failed (test|assay|qc)|cancell?ed"
)
# These can be a class too, as in adequate against inadequate.
_MAYBE_NO_RESULT = re.compile(r"fail(ed|ure)?|invalid|insufficient|inadequate|unsatisfactory|inconclusive")


def key_of(name: str) -> str:
    """A column name without its case, spaces and punctuation: `Slide ID` is `slide_id`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_missing(cells: pd.Series) -> pd.Series:
    """Which cells are empty or say "no value". A lone `-` does too, unless the column also has `+`."""
    values = cells.unique()
    dash_is_a_value = any(value.strip("+123") == "" and "+" in value for value in values)
    return cells.isin([v for v in values if _MISSING.fullmatch(v) or (v == "-" and not dash_is_a_value)])


def lacks_result(cells: pd.Series) -> pd.Series:
    """Which cells are missing, or say that a test has no result. `failed` does so only beside two other values."""
    missing = is_missing(cells)
    words = {value: fold_spelling(value.replace("_", " ")) for value in cells[~missing].unique()}
    markers = {value for value, word in words.items() if _NO_RESULT.fullmatch(word)}
    doubtful = {value for value, word in words.items() if _MAYBE_NO_RESULT.fullmatch(word)}
    if len({words[value] for value in words.keys() - markers - doubtful}) >= 2:
        markers |= doubtful
    return missing | cells.isin(markers)


def fold_spelling(value: str) -> str:
    """One key for `LUAD`, `luad` and `LUAD.`, and for `1` and `1.0`. Leading zeros stay."""
    folded = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    return _WHOLE.sub(r"\1", folded.rstrip(".,;: ") or folded)


def one_spelling(cells: pd.Series) -> pd.Series:
    """Give the values that differ only in case, spacing or a final stop their commonest spelling."""
    counts = cells.value_counts()
    chosen: dict[str, str] = {}
    for value in sorted(counts.index, key=lambda value: (-counts[value], value)):
        chosen.setdefault(fold_spelling(value), _WHOLE.sub(r"\1", value))
    return cells.map({value: chosen[fold_spelling(value)] for value in counts.index})


def has_value(cells: pd.Series, text: str, where: str, may_lack: bool = False) -> pd.Series:
    """Which cells have one of the values in `text`. A value with a comma of its own is tried whole."""
    keys = cells.map(fold_spelling)
    present = set(keys)
    wanted = [text] if fold_spelling(text) in present else text.split(",")
    for value in wanted:
        if fold_spelling(value) not in present and not may_lack:
            raise InputError(f"{where}: no row has '{value.strip()}'. {suggest(value, cells.unique())}")
    return keys.isin([fold_spelling(value) for value in wanted])


def codes_of(cells: pd.Series, names: tuple[str, ...]) -> np.ndarray:
    """Each cell's position in `names`, however it is spelt, or -1."""
    known = {fold_spelling(name): index for index, name in enumerate(names)}
    return cells.map({value: known.get(fold_spelling(value), -1) for value in cells.unique()}).to_numpy(int)
