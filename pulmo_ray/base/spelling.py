"""One key for the many ways in which people type a name, a value, or no value."""

import re
import unicodedata

import pandas as pd

_WHOLE = re.compile(r"^(-?\d+)[.,]0+$")
_MISSING = re.compile(
    r"|na|n/a|n\.a\.?|#n/a|<na>|nan|null|missing|unknown|not (available|applicable|reported|evaluated|assessed|done)"
    r"|n/d|\?|\.|'?--+|[–—]|\[[a-z ]+\]|#[a-z/0]+[!?]",
    re.IGNORECASE,
)


def key_of(name: str) -> str:
    """A column name without its case, spaces and punctuation: `Slide ID` is `slide_id`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_missing(cells: pd.Series) -> pd.Series:
    """Which cells are empty or say "no value". A lone `-` does too, unless the column also has `+`."""
    values = cells.unique()
    dash_is_a_value = any(value.strip("+123") == "" and "+" in value for value in values)
    return cells.isin([v for v in values if _MISSING.fullmatch(v) or (v == "-" and not dash_is_a_value)])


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
