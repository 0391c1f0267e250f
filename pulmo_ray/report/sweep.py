"""The sections of a sweep's page, from its tables."""

from collections.abc import Iterator

import pandas as pd

from pulmo_ray.base.errors import format_list, pluralize
from pulmo_ray.report import figures
from pulmo_ray.report.evaluation import with_intervals
from pulmo_ray.report.page import Picture, Section, p_text
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.scores import overall_rows

_SHOWN_UNMATCHED = 20
_ROLE_VERBS = {"train": "train", "val": "validate", "test": "test"}


def flow_section(
    samples: pd.DataFrame, splits: pd.DataFrame, unmatched: pd.DataFrame, stored: int, listed: int
) -> Section:
    """Follow the `stored` slides to the tested patients. The table had `listed` rows."""
    used, tested = (
        sum(map(len, samples["slides"])),
        samples.loc[splits.loc[splits["role"] == "test", "sample"].unique()],
    )
    patients = splits.join(samples["patient_id"], on="sample").groupby(["role", "fold"])["patient_id"].nunique()
    roles = ", ".join(f"{patients[role].mean():,.0f} to {verb}" for role, verb in _ROLE_VERBS.items())
    left_out = {
        "slides without a usable row": stored - used,
        "ids in the table without a slide": int((unmatched["problem"] == "no such slide").sum()),
    }

    def cohort(rows: pd.DataFrame) -> str:
        return f"{pluralize(len(rows), 'bag')} of {pluralize(rows['patient_id'].nunique(), 'patient')}"

    steps = [
        (f"{pluralize(stored, 'slide')} with features;\n{pluralize(listed, 'row')} in the table", ""),
        (
            f"{pluralize(used, 'slide')} with an outcome:\n{cohort(samples)}",
            "\n".join(f"Left out, {reason}: {count:,}" for reason, count in left_out.items() if count > 0),
        ),
        (f"{pluralize(splits['fold'].nunique(), 'fold')}, by patient. In each, about\n{roles}", ""),
        (f"Tested on a model that had not seen them:\n{cohort(tested)}", ""),
    ]
    names = "; ".join(
        f"{problem}: {format_list(part['id'], _SHOWN_UNMATCHED)}" for problem, part in unmatched.groupby("problem")
    )
    text = "A bag is the slides that get one prediction."
    if names:
        text += f" Left out, as in unmatched.csv, with {names}."
    return Section(
        "Flow of patients and slides",
        text,
        pictures=[Picture("flow", "From the store to the test.", figures.flow(steps))],
    )


def _marks(p: float, difference: float) -> str:
    if pd.isna(p):
        return ""
    stars = "***" if p < 0.001 else "**" if p < 0.01 else "*" if p < 0.05 else "ns"
    return f"\u00a0{stars}{'↓' if difference > 0 else '↑' if difference < 0 else ''}"


def sweep_sections(
    tables: dict[str, pd.DataFrame], spreads: pd.DataFrame, metric: str, failures: list[str]
) -> Iterator[Section]:
    """Make the sections on a sweep's configurations.

    `spreads` has each configuration's `name`, and each `metric` with its `fold_mean` and `fold_sd`.
    """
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
