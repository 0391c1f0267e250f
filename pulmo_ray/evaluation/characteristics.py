"""The table that describes a cohort, in all and by outcome."""

from collections.abc import Iterator

import pandas as pd

_MOST_STRATA, _MOST_LEVELS = 6, 12


def _summary(values: pd.Series, everyone: pd.Series) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each line for one column."""

    def share(count: int) -> str:
        return f"{count:,} ({count / len(values):.0%})"

    if everyone.dtype == float and everyone.nunique() > 2:
        low, median, high = values.quantile([0.25, 0.5, 0.75])
        yield (
            f"{everyone.name}, median (quartiles)",
            "" if pd.isna(median) else f"{median:.4g} ({low:.4g} to {high:.4g})",
        )
    else:
        levels = sorted(everyone.value_counts().index[:_MOST_LEVELS])
        for level in levels:
            yield (
                f"{everyone.name}: {f'{level:g}' if isinstance(level, float) else level}",
                share((values == level).sum()),
            )
        if everyone.nunique() > _MOST_LEVELS:
            yield f"{everyone.name}: all others", share((values.notna() & ~values.isin(levels)).sum())
    if everyone.isna().any():
        yield f"{everyone.name}: missing", share(values.isna().sum())


def characteristics(patient: pd.Series, strata: pd.Series, columns: pd.DataFrame) -> pd.DataFrame:
    """Tabulate `columns`, which have a row for each sample. Within each part of the table, a patient counts once."""
    parts = {"Everyone": patient}
    if strata.nunique() <= _MOST_STRATA:
        parts |= {f"Outcome {name}": own for name, own in patient.groupby(strata)}
    table = {}
    for name, own in parts.items():
        first = columns.loc[own.drop_duplicates().index]
        table[name] = {"Patients": f"{len(first):,}", "Samples": f"{len(own):,}"}
        for column in columns:
            table[name] |= dict(_summary(first[column], columns[column]))
    return pd.DataFrame(table).rename_axis("characteristic").reset_index()
