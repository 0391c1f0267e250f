"""The kinds of task, and how to tell which one is meant: from options, a table, predictions or a released head."""

from typing import Any

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.predict import ConvertConfig
from pulmo_ray.stats.predictions import Predictions, positive_class
from pulmo_ray.tasks.classification import LABEL_COLUMNS, Classification
from pulmo_ray.tasks.ordinal import Ordinal
from pulmo_ray.tasks.regression import Regression
from pulmo_ray.tasks.survival import BINS, TimeToEvent
from pulmo_ray.tasks.task import Task

AnyTask = Task[Any]
# A table of predictions is of the first kind that recognises it.
TASKS: dict[str, type[AnyTask]] = {task.kind: task for task in (Ordinal, Classification, TimeToEvent, Regression)}
# The columns that may be in a table of predictions, by which its header is found.
PREDICTION_COLUMNS = (*LABEL_COLUMNS, "time", "event", "risk", "prediction")


def kind_of_options(options: LabelOptions) -> type[AnyTask] | None:
    """Return None if the options name no outcome."""
    if options.time:
        return TimeToEvent
    if not options.target:
        return None
    if options.kind == Regression.kind and (options.classes or options.order):
        raise InputError("--kind regression predicts the number itself. Leave out --classes and --order.")
    if options.kind == Classification.kind and options.order:
        raise InputError("--kind classification is for classes without an order. Leave it out, or --order.")
    return TASKS[options.kind or ("ordinal" if options.order else "classification")]


def kind_of_table(table: Table) -> tuple[type[AnyTask], list[str]]:
    """Recognise a table of predictions, and name its columns of truth."""
    for kind in TASKS.values():
        if columns := kind.truth_columns(table):
            return kind, columns
    raise InputError(f"{table.url} has no prob_<class> columns, no risk and no prediction. Is it of predictions?")


def task_of(found: Predictions) -> AnyTask:
    [kind] = [kind for kind in TASKS.values() if type(found) is kind.record]
    return kind.of_predictions(found)


def task_of_head(config: ConvertConfig, outputs: int) -> tuple[AnyTask, list[str]]:
    """Return the task of a released head, and notes on it."""
    if config.survival:
        if outputs != BINS or config.classes:
            raise InputError(f"A survival head has {BINS} outputs and no --classes; {config.head} has {outputs}.")
        return TimeToEvent(), []
    names = config.classes[0].split(",") if len(config.classes) == 1 else config.classes
    classes = tuple(name.strip() for name in names) or tuple(map(str, range(outputs)))
    if not len(classes) == len(set(map(fold_spelling, filter(None, classes)))) == outputs:
        raise InputError(f"--classes: {config.head} has {outputs} outputs, and each needs a name of its own.")
    task = Classification(classes, positive_class(classes, config.positive))
    notes = [f"Positive class: {task.positive}."] if task.positive else []
    if outputs == BINS and not config.classes:
        notes.append("A survival head has four outputs too. If this is one, give --survival.")
    return task, notes


def bags_are_patients(options: LabelOptions) -> bool:
    """Whether all of a patient's rows are one bag."""
    kind = kind_of_options(options)
    return options.bag == "patient" or bool(kind and kind.is_of_the_patient)
