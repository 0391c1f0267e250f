"""What a reader study shows: its schedule, and each case's slides, truth and call from the model."""

from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.spelling import fold_spelling, is_missing, key_of
from pulmo_ray.base.tables import Table, read_table
from pulmo_ray.cohort.samples import IdIndex
from pulmo_ray.config.slides import SlideOptions
from pulmo_ray.config.viewer import ServeConfig
from pulmo_ray.slides.sources import Source, find_slides, require_distinct
from pulmo_ray.stats.readers.reads import CASE_COLUMNS, CONDITIONS, READER_COLUMNS, names_in
from pulmo_ray.tasks.classification import probability_columns

_TRUTH_COLUMNS = ("truth", "label", "diagnosis")
_SLIDE_COLUMNS = ("slide_id", "slides", "slide", "slide_ids")


@dataclass(frozen=True)
class Case:
    """One case of one task. `choices` are the task's diagnoses, and `probability` is that of the model's `call`."""

    slides: list[Source]
    truth: str
    choices: list[str]
    call: str
    probability: float


def _tasks_in(table: Table) -> pd.Series:
    return names_in(table, column) if (column := table.find("task")) else pd.Series("", table.cells.index)


def read_schedule(url: str) -> pd.DataFrame:
    """Read reader, period, position, condition, task, case and any experience, in the order of reading."""
    url = url if storage.stat(url) else storage.join(url, "schedule.csv")
    table = read_table(url, [*READER_COLUMNS, *CASE_COLUMNS, "period", "position", "condition"])
    reader, case, condition = table.require(*READER_COLUMNS), table.require(*CASE_COLUMNS), table.require("condition")
    rows = pd.DataFrame({"reader": names_in(table, reader), "task": _tasks_in(table), "case": names_in(table, case)})
    rows["period"], rows["position"] = (table.numbers(table.require(name)) for name in ("period", "position"))
    rows["condition"] = table.cells[condition].map(fold_spelling)
    table.refuse(~rows["period"].isin([1, 2]), table.require("period"), "write 1 or 2")
    table.refuse(~rows["condition"].isin(CONDITIONS), condition, "write assisted or unassisted")
    for shared in ("period", "condition"):
        table.refuse(
            rows.duplicated(["reader", shared, "task", "case"]), case, f"the reader has it twice in a {shared}"
        )
    if column := table.find("experience"):
        rows["experience"] = names_in(table, column)
    return rows.astype({"period": int}).sort_values(["reader", "period", "position"], ignore_index=True)


class _Predictions:
    """A table of the model's calls, whose rows are found by sample or by patient."""

    def __init__(self, url: str) -> None:
        table = read_table(url, ["sample_id", "patient_id", "call", *CASE_COLUMNS])
        if not any(key_of(column).startswith("prob") for column in table.cells):
            raise InputError(f"{url} has no prob_<class> columns. A reader study needs a model of classes.")
        found = probability_columns(table)
        self.url, self.classes, columns = url, list(found), found.values()
        chances = dict(zip(map(fold_spelling, self.classes), map(table.numbers, columns), strict=True))
        self._chances = pd.DataFrame(chances, table.cells.index)
        self._calls = self._chances.idxmax(axis=1)
        if column := table.find("call"):
            self._calls = table.cells[column].map(fold_spelling)
            table.refuse(~self._calls.isin(chances), column, f"write one of {format_list(self.classes, 10)}")
        names = [table.require("sample_id", *CASE_COLUMNS), table.find("patient_id")]
        self._rows = [table.cells.groupby(table.cells[name].map(fold_spelling)).groups for name in filter(None, names)]

    def find(self, case: str, slides: list[str]) -> tuple[str, float] | None:
        """Return the call for a case's own slides, or else for its id, and the probability of that call."""
        names = [fold_spelling(name) for name in (";".join(sorted(slides)), case)]
        for rows in (by_id[name] for by_id in self._rows for name in names if name in by_id):
            if len(rows) > 1:
                raise InputError(
                    f"{self.url} has {len(rows)} predictions for the case {case}. Predict with --labels and "
                    "--bag patient, so that each case has one."
                )
            return self._calls[rows[0]], float(self._chances.at[rows[0], self._calls[rows[0]]])
        return None


def _case_rows(url: str) -> pd.DataFrame:
    """Read task, case, truth and slides, which are the case's own id if no column has them."""
    table = read_table(url, [*CASE_COLUMNS, *_TRUTH_COLUMNS, *_SLIDE_COLUMNS, "task"])
    case, truth = table.require(*CASE_COLUMNS), table.require(*_TRUTH_COLUMNS)
    rows = pd.DataFrame({"task": _tasks_in(table), "case": names_in(table, case), "truth": names_in(table, truth)})
    slides = table.cells[table.find(*_SLIDE_COLUMNS) or case]
    rows["slides"] = slides.mask(is_missing(slides), rows["case"])
    table.refuse(rows["truth"] != rows.groupby(["task", "case"])["truth"].transform("first"), truth, "a case has two")
    return rows


def _model_of(task: str, truths: set[str], bags: dict[str, list[str]], tables: list[_Predictions]) -> _Predictions:
    """Choose the table that has the most of a task's diagnoses, and then of its cases."""
    true = set(map(fold_spelling, truths))

    def fit(table: _Predictions) -> tuple[int, int]:
        shared = len(true & set(map(fold_spelling, table.classes)))
        return shared, sum(table.find(*bag) is not None for bag in bags.items()) if shared else 0

    best, *others = sorted(tables, key=fit, reverse=True)
    said, of_task = set(map(fold_spelling, best.classes)), f" of {task}" if task else ""
    if true - said and said - true:
        raise InputError(
            f"The truths{of_task} are {format_list(sorted(truths), 10)}, and the classes in {best.url} are "
            f"{format_list(best.classes, 10)}. Use the same names in both."
        )
    if others and fit(others[0]) == fit(best):
        raise InputError(f"{best.url} and {others[0].url} both fit the cases{of_task}. Give one of them.")
    return best


def read_trial_cases(config: ServeConfig, schedule: pd.DataFrame) -> dict[tuple[str, str], Case]:
    """Gather every scheduled case, by task and id. One that lacks its truth, slides or call is refused now."""
    sources, _ = find_slides(SlideOptions(slides=config.slides, mpp=config.mpp))
    require_distinct(sources, config.slides)
    files = {source.slide_id: source for source in sources if source.files}
    index, tables = IdIndex(files), list(map(_Predictions, dict.fromkeys(config.predictions)))
    rows = _case_rows(config.cases)
    listed = dict(list(rows.groupby([rows["task"].map(fold_spelling), rows["case"].map(fold_spelling)])))

    def require(lacking: list[str], what: str, where: str) -> None:
        if lacking:
            raise InputError(f"{where} lacks {pluralize(len(lacking), what)} of the study: {format_list(lacking)}.")

    cases = {}
    for task, ids in schedule.groupby("task")["case"].unique().items():
        keys = {case: (fold_spelling(task), fold_spelling(case)) for case in ids}
        require([case for case in ids if keys[case] not in listed], "case", config.cases)
        truths = {case: listed[key]["truth"].iloc[0] for case, key in keys.items()}
        named = {
            case: [name for cell in listed[key]["slides"] for name in index.split(cell)] for case, key in keys.items()
        }
        require([name for names in named.values() for name in names if not index.find(name)], "slide", config.slides)
        bags = {case: list(dict.fromkeys(filter(None, map(index.find, names)))) for case, names in named.items()}
        model = _model_of(task, set(truths.values()), bags, tables)
        calls = {case: found for case, bag in bags.items() if (found := model.find(case, bag))}
        require([case for case in ids if case not in calls], "case", model.url)
        spelling = {fold_spelling(name): name for name in [*model.classes, *truths.values()]}
        choices = [spelling[key] for key in sorted(spelling)]
        for case, (call, probability) in calls.items():
            cases[task, case] = Case(
                [files[name] for name in bags[case]], truths[case], choices, spelling[call], probability
            )
    return cases
