"""The sections of a sweep's page, from its tables."""

from collections.abc import Iterator

import pandas as pd

from pulmo_ray.report import figures
from pulmo_ray.report.evaluation import with_intervals
from pulmo_ray.report.page import Picture, Section, p_text
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.scores import overall_rows

_SHOWN_UNMATCHED = 20


def cohort_section(samples: pd.DataFrame, unmatched: pd.DataFrame) -> Section:
    rows = {
        name: (part["patient_id"].nunique(), len(part), sum(map(len, part["slides"])))
        for name, part in [*samples.groupby("stratum"), ("all together", samples)]
    }
    table = pd.DataFrame(rows, ["patients", "bags", "slides"]).T.rename_axis("outcome").reset_index()
    left_out = "; ".join(
        f"{problem}: {', '.join(part['id'].head(_SHOWN_UNMATCHED))}{(', ...' if len(part) > _SHOWN_UNMATCHED else '')}"
        for problem, part in unmatched.groupby("problem")
    )
    text = "A bag is the slides that get one prediction."
    return Section("Patients", text + (f" Left out, as in unmatched.csv, with {left_out}." if left_out else ""), table)


def _marks(p: float, difference: float) -> str:
    if pd.isna(p):
        return ""
    stars = "***" if p < 0.001 else "**" if p < 0.01 else "*" if p < 0.05 else "ns"
    return f"\u00a0{stars}{'↓' if difference > 0 else '↑' if difference < 0 else ''}"


def sweep_sections(
    tables: dict[str, pd.DataFrame], spreads: pd.DataFrame, metric: str, failures: list[str]
) -> Iterator[Section]:
    """`spreads` has each configuration's `name`, and each `metric` with its `fold_mean` and `fold_sd`."""
    board, name = tables["leaderboard"], metric_name(metric)
    done = board[board["status"] != "failed"]
    if failures:
        yield Section("Failed trials", table=pd.DataFrame({"trial": failures}))
    if len(board) > 1:
        best = done.drop_duplicates(["aggregator", "encoder"])
        cells = best.pivot(index="aggregator", columns="encoder", values="test").loc[best["aggregator"].unique()]
        caption = f"Test {name}. Each cell is the pair's best configuration on validation rows."
        shown = board[["name", "validation"]].assign(
            test=with_intervals(board, "test", "low", "high"), adjusted_p=board["p_adjusted"].map(p_text)
        )
        text = (
            f"{name} of every configuration, in order of validation score; p is of the paired difference from the "
            "first. The best test score here is too high, since it is picked by looking at test rows."
        )
        shown = shown.join(board[["seconds", "status"]]).rename(columns={"name": "configuration"})
        yield Section("Leaderboard", text, shown, [Picture("grid", caption, figures.grid(cells))])
        yield from _spread_sections(spreads, tables["comparisons"])
        chosen = tables["selection"][["fold", "name", "validation", "validation_loss"]]
        text = "The best on each fold's validation rows predicts its test rows. What follows is of those predictions."
        yield Section("Selection", text, chosen.rename(columns={"name": "configuration"}))
    if "baselines" in tables:
        rows = tables["baselines"]
        shown = rows[["model"]].assign(
            metric=rows["metric"].map(metric_name),
            score=with_intervals(rows),
            adjusted_p=rows["p_adjusted"].map(p_text),
        )
        text = (
            "On the same folds. p is of the paired difference from the first row, Holm-adjusted. The clinical columns "
            "are named under Methods. If site alone scores well, the score within sites is the one to trust."
        )
        yield Section("Baselines", text, shown)


def _spread_sections(spreads: pd.DataFrame, tests: pd.DataFrame) -> Iterator[Section]:
    if spreads["fold_sd"].isna().all():
        return
    tests = overall_rows(tests, "permutation")
    rows = spreads.merge(tests.rename(columns={"b": "name"}), how="left", on=["name", "metric"])
    rows["text"] = [
        f"{row.fold_mean:.3f}\u00a0±\u00a0{row.fold_sd:.3f}{_marks(row.p_adjusted, row.difference)}".replace("nan", "–")
        for row in rows.itertuples()
    ]
    table = rows.groupby(["name", "metric"], sort=False)["text"].first().unstack(sort=False)
    text = (
        "Mean ± SD over folds. Marks are for the difference from the first row, by a permutation test on patients with "
        "Holm's adjustment: * p < 0.05, ** p < 0.01, *** p < 0.001, ns otherwise; ↓ is lower than the first row."
    )
    yield Section(
        "Configurations over folds", text, table.rename(columns=metric_name).rename_axis("configuration").reset_index()
    )
