"""Models of a table's columns, alone and with the images, on a run's own folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pulmo_ray.base.manifest import Output
from pulmo_ray.base.records import Fusion, Term
from pulmo_ray.cohort.covariates import design_matrix, read_covariates, read_sites, terms_of
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.crossval.outputs import Outputs, held_out_role, out_of_fold
from pulmo_ray.crossval.plan import FOCUS_MM, HELD_OUT, CrossValidationData
from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.evaluation.metrics import headline_estimate
from pulmo_ray.inference.fusion import fused
from pulmo_ray.mil.linear import LinearFit, fit_linear, fit_weights
from pulmo_ray.report.page import p_text
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import interval_text, overall_rows
from pulmo_ray.tasks.registry import AnyTask

IMAGES, LINEAR, SITE, CLINICAL, COMBINED = NAMES = (
    "images",
    "linear on the mean",
    "site alone",
    "clinical alone",
    "images and clinical",
)
# The weights of images and of clinical data are near 1 unless the rows show otherwise.
_WEIGHT_SD = 0.5


def baseline_file(name: str) -> str:
    return f"baselines/{name.replace(' ', '_')}.csv"


def _weights(task: AnyTask, truth: Predictions, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the weights of images and clinical data, and an offset.

    The less the second adds, the nearer it stays to 0.
    """
    alone, both = (fit_weights(task, truth, own, 1.0, _WEIGHT_SD, 0.0) for own in (parts * [[[1]], [[0]]], parts))
    alone[0][1] = 0
    losses = [task.likelihood(truth, np.tensordot(weights, parts, 1) + offset)[0] for weights, offset in (alone, both)]
    trust = 1 - np.exp(min(losses[1] - losses[0], 0))
    return alone[0] + trust * (both[0] - alone[0]), alone[1] + trust * (both[1] - alone[1])


@dataclass(frozen=True)
class Baselines:
    """The simpler models that a run is held against.

    With `fuse`, the run's own model is that of images and clinical data, and the images alone are a baseline.
    """

    data: CrossValidationData
    sites: pd.Series | None
    covariates: pd.DataFrame
    fuse: bool

    @classmethod
    def of(cls, data: CrossValidationData, config: TaskOptions) -> "Baselines":
        covariates = read_covariates(data.cohort, config.covariates, config)
        return cls(data, read_sites(data.cohort, config), covariates, config.fuse)

    def _fit(self, columns: pd.DataFrame, fold: int) -> tuple[list[Term], LinearFit]:
        rows = self.data.rows(fold, HELD_OUT)
        terms = terms_of(columns.iloc[rows])
        return terms, fit_linear(self.data.task, self.data.truth.rows(rows), design_matrix(columns.iloc[rows], terms))

    def _alone(self, columns: pd.DataFrame) -> Predictions:
        data, outputs = self.data, []
        for fold in range(data.folds):
            terms, fit = self._fit(columns, fold)
            tested = design_matrix(columns.iloc[data.rows(fold, "test")], terms) @ fit.weight + fit.bias
            outputs.append({HELD_OUT: data.task.as_outputs(fit.held_out), "test": data.task.as_outputs(tested)})
        return out_of_fold(data, outputs)

    def fusions(self, images: Sequence[Outputs]) -> list[Fusion]:
        """Weigh each fold's images against its clinical model, on rows that neither was fitted on."""
        data, fusions = self.data, []
        for fold, outputs in enumerate(images):
            terms, clinical = self._fit(self.covariates, fold)
            rows = data.rows(fold, role := held_out_role(outputs))
            # The validation rows are the last of those that are held out.
            parts = np.stack([data.task.as_scores(outputs[role]), clinical.held_out[-len(rows) :]])
            weights, offset = _weights(data.task, data.truth.rows(rows), parts)
            fit = clinical.rescaled(weights[1], offset)
            fusions.append(
                Fusion(image_weight=weights[0], terms=terms, weight=fit.weight.tolist(), bias=fit.bias.tolist())
            )
        return fusions

    def combined(self, images: Sequence[Outputs]) -> list[Outputs]:
        def own(fold: int, fusion: Fusion, role: str) -> np.ndarray:
            if role == FOCUS_MM:
                return images[fold][role]
            return fused(self.data.task, fusion, images[fold][role], self.covariates.iloc[self.data.rows(fold, role)])

        fusions = enumerate(self.fusions(images))
        return [{role: own(fold, fusion, role) for role in images[fold]} for fold, fusion in fusions]

    def predictions(self, images: Sequence[Outputs], linear: Sequence[Outputs] = ()) -> dict[str, Predictions]:
        """Gather every model's predictions by name, with the run's own first."""
        found = {IMAGES: out_of_fold(self.data, images)}
        if linear:
            found[LINEAR] = out_of_fold(self.data, linear)
        if self.sites is not None:
            found[SITE] = self._alone(self.sites.astype(object).rename("site").to_frame())
        if len(self.covariates.columns):
            found |= {CLINICAL: self._alone(self.covariates), COMBINED: out_of_fold(self.data, self.combined(images))}
        return {COMBINED: found[COMBINED]} | found if self.fuse else found

    def write(
        self, models: dict[str, Predictions], resampler: Resampler, output: Output
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Write baselines.csv and the baselines' predictions. Return that table, and the tests that it sums up.

        Each `difference` is the first model minus the baseline.
        """
        task, others = self.data.task, list(models)[1:]
        rows = {name: (task.headline, *headline_estimate(found, resampler)) for name, found in models.items()}
        if self.sites is not None:
            by_sample = self.sites.set_axis(self.data.truth.sample)[models[IMAGES].sample]
            sites = pd.factorize(by_sample, use_na_sentinel=False)[0]
            rows["images, within sites"] = task.rank_metric, *headline_estimate(models[IMAGES], resampler, sites)
        table = pd.DataFrame.from_dict(rows, "index", columns=["metric", "value", "low", "high"]).rename_axis("model")
        tests = compare(models, [task.headline], resampler, against_first=True)
        paired = overall_rows(tests).set_index("b").rename(columns={"low": "difference_low", "high": "difference_high"})
        table = table.join(paired[["difference", "difference_low", "difference_high", "p", "p_adjusted"]])
        table = table.assign(predictions=pd.Series({name: baseline_file(name) for name in others})).reset_index()
        for name in others:
            output.write_csv(baseline_file(name), models[name].frame())
        output.write_csv("baselines.csv", table)
        return table, tests

    def lead(self, table: pd.DataFrame) -> list[str]:
        """Say what the images add to the clinical data, and the other way round."""
        if not self.fuse:
            return []
        rows, lines = table.set_index("model"), []
        for baseline, alone, added in [
            (CLINICAL, "Clinical data", "The images add"),
            (IMAGES, "Images", "Clinical data add"),
        ]:
            row = rows.loc[baseline]
            gain = interval_text(row["difference"], row["difference_low"], row["difference_high"])
            lines.append(
                f"{alone} alone score {row['value']:.3f}. {added} {gain}, p {p_text(row['p']) or 'undefined'}."
            )
        return lines
