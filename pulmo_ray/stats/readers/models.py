"""Effects on reads: by the paper's GEE, and with both readers and cases as random."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.genmod import cov_struct, families
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.genmod.generalized_linear_model import GLM

from pulmo_ray.stats.resampling import Z, wilson

Row = dict[str, Any]


def two_way(influence: np.ndarray, reader: pd.Series, case: pd.Series, fitted: int = 1) -> tuple[float, float]:
    """Variance and degrees of freedom of an estimate to which each read adds `influence`.

    The spread between readers, plus the covariance that they owe to shared cases: Obuchowski and Rockette's
    variance with Hillis's (2007) degrees of freedom, in sandwich form. `fitted` counts the parameters that use up
    readers, such as the mean and each experience level.
    """
    cells = pd.Series(influence).groupby([reader.to_numpy(), case.to_numpy()]).sum()
    by_reader, independent = cells.groupby(level=0).sum(), (cells**2).sum()
    cells -= cells.groupby(level=0).transform("mean")
    by_case = cells.groupby(level=1).sum()
    readers, cases = len(by_reader), len(by_case)
    if readers <= fitted or cases < 2:
        return np.nan, np.nan
    between = (by_reader**2).sum() * readers / (readers - fitted)
    shared = max((by_case**2).sum() - (cells**2).sum(), 0) * cases / (cases - 1) * readers / (readers - 1)
    # A few readers may agree by chance, which must not make their reads surer than independent ones.
    between = max(between, independent - shared)
    if (total := between + shared) < 1e-20:
        return np.nan, np.nan
    return total, min((readers - fitted) * (total / max(between, 1e-30)) ** 2, max(cases - 1, readers - fitted))


def share(flags: pd.Series, reads: pd.DataFrame) -> Row:
    """A proportion of reads, with Wilson's interval on the size that its two-way variance implies."""
    if not len(flags):
        return {"n": 0, "note": "Undefined: there are no such reads"}
    value = float(flags.mean())
    spread, freedom = two_way((flags.to_numpy(float) - value) / len(flags), reads["reader"], reads["case"])
    size, critical = reads["case"].nunique(), Z
    if np.isfinite(spread):
        size, critical = min(value * (1 - value) / spread, len(flags)), special.stdtrit(freedom, 0.975)
    low, high = map(float, wilson(np.array(value), np.array(size), critical))
    return {"estimate": value, "low": low, "high": high, "n": len(flags), "count": int(flags.sum())}


def gee(outcome: np.ndarray, design: np.ndarray, groups: np.ndarray, family: Any) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients and robust errors under an exchangeable correlation, or independence if that does not converge."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # Convergence is checked here.
        for structure in (cov_struct.Exchangeable(), cov_struct.Independence()):
            try:
                result = GEE(outcome, design, groups, family=family, cov_struct=structure).fit(maxiter=30)
            except (ValueError, ZeroDivisionError, np.linalg.LinAlgError):
                continue
            if result is not None and result.converged and np.isfinite(result.bse).all():
                return np.asarray(result.params), np.asarray(result.bse)
    return (np.full(design.shape[1], np.nan),) * 2


def effect(
    reads: pd.DataFrame, outcome: str, adjust: Sequence[str] = (), by_pair: bool = False, by_period: bool = False
) -> Row:
    """What assistance does to `outcome`, on the model's own scale; with `by_period`, how period 2 changes that.

    `low`, `high` and `p` cluster on readers or, `by_pair`, on reader-case pairs. The `two_way` ones allow for both.
    """
    reads = reads[reads[outcome].notna()]
    is_binary, assisted = outcome == "correct", reads["assisted"].to_numpy(float)
    late = (reads["period"] == 2).to_numpy(float) if by_period else np.zeros(len(reads))
    arms = reads[outcome].groupby([assisted, late]).mean()
    if len(arms) < (4 if by_period else 2):
        return {
            "n": len(reads),
            "note": "Undefined: it needs reads of both conditions" + (" in each period" if by_period else ""),
        }
    if is_binary and arms.isin([0, 1]).any():
        return {"n": len(reads), "note": "Undefined: in one arm the reads are all right, or all wrong"}
    for name in adjust if is_binary else ():  # A level with no error says nothing, and has an infinite coefficient.
        if name in reads and reads.groupby(name)[outcome].nunique().min() == 1:
            informative = reads[reads.groupby(name)[outcome].transform("nunique") > 1]
            note = f"Leaves out the reads of any {name} in which they are all right, or all wrong"
            return {"note": note} | effect(informative, outcome, adjust, by_pair, by_period)

    columns = [np.ones(len(reads)), *([assisted * late, assisted, late] if by_period else [assisted])]
    for name in (name for name in adjust if name in reads):
        for level in pd.get_dummies(reads[name], drop_first=True, dtype=float).to_numpy().T:
            if np.linalg.matrix_rank(np.column_stack([*columns, level])) > len(columns):
                columns.append(level)
    design, values = np.column_stack(columns), reads[outcome].to_numpy(float)
    family = families.Binomial() if is_binary else families.Gaussian()
    groups = reads.groupby(["reader", "case"] if by_pair else "reader").ngroup().to_numpy()
    coefficients, errors = gee(values, design, groups, family)
    estimate, error = coefficients[1], errors[1] if errors[1] > 1e-10 else np.nan
    if np.isnan(estimate):
        return {"n": len(reads), "note": "Undefined: the model does not converge"}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An exact fit is reported as having no variance.
        plain = GLM(values, design, family).fit()
    influence = (values - plain.fittedvalues) * (design @ plain.normalized_cov_params[1])
    # A contrast between readers, rather than within each, uses up a reader for each term that is fixed per reader.
    is_between = by_period or reads.groupby("reader")["assisted"].nunique().max() == 1
    levels = reads["experience"].nunique() if "experience" in adjust and "experience" in reads else 1
    spread, freedom = two_way(influence, reads["reader"], reads["case"], 1 + levels if is_between else 1)
    if np.isnan(spread) and not by_pair:  # Too few readers to cluster on.
        error = np.nan
    row: Row = {"estimate": estimate, "n": len(reads)}
    for prefix, width, df in [("", error, np.inf), ("two_way_", np.sqrt(spread), freedom)]:
        half = special.stdtrit(df, 0.975) * width
        row |= {f"{prefix}low": estimate - half, f"{prefix}high": estimate + half}
        row[f"{prefix}p"] = 2 * special.stdtr(df, -abs(estimate / width))
    return row | ({"note": "No two-way interval: too few readers, or no variation"} if np.isnan(spread) else {})
