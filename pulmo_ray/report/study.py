"""A study's page, gathered as its stages end."""

from dataclasses import dataclass, field, replace

import pandas as pd

from pulmo_ray.report.evaluation import with_intervals
from pulmo_ray.report.page import Picture, Section
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.predictions import OVERALL
from pulmo_ray.stats.scores import ALL

_EXTERNAL = "External cohorts were scored once, by the mean of the frozen fold models of each task's leader."


@dataclass
class StudyPage:
    lead: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    panels: list[Section] = field(default_factory=list)
    _slides: list[pd.DataFrame] = field(default_factory=list)
    _scores: list[pd.DataFrame] = field(default_factory=list)
    _parts: list[Section] = field(default_factory=list)

    def add_slides(self, cohort: str, table: pd.DataFrame) -> None:
        self._slides.append(table.assign(cohort=cohort))

    def add_task(
        self,
        task: str,
        cohort: str,
        brief: list[str],
        lead: list[str],
        notes: list[str],
        metrics: pd.DataFrame,
        sections: list[Section],
        methods: str,
    ) -> None:
        self.lead.append("\n".join([f"{task}, cross-validated on {cohort}", *brief]))
        self._add(task, cohort, "\n".join(lead), notes, metrics, sections)
        self.methods.append(f"{task}: {methods}")

    def add_external(
        self, task: str, cohort: str, lead: str, notes: list[str], metrics: pd.DataFrame, sections: list[Section]
    ) -> None:
        self.lead.append(f"{task}, on the external cohort {cohort}\n{lead}")
        self._add(
            task, cohort, f"{lead}\nThis cohort is external: no model was trained on it.", notes, metrics, sections
        )
        self.methods = [*(text for text in self.methods if text != _EXTERNAL), _EXTERNAL]

    def _add(
        self, task: str, cohort: str, lead: str, notes: list[str], metrics: pd.DataFrame, sections: list[Section]
    ) -> None:
        self.notes += [f"{task} on {cohort}: {note}" for note in notes]
        score = metrics[(metrics["group"] == ALL) & (metrics["class"] == OVERALL)].head(1)
        self._scores.append(score.assign(task=task, cohort=cohort))
        self._parts.append(Section(f"{task} on {cohort}", lead))
        for section in sections:
            pictures = [
                replace(p, name=f"{task}/{cohort}/{p.name}") for p in section.pictures if isinstance(p, Picture)
            ]
            self._parts.append(replace(section, pictures=pictures, level=3))

    def summary(self) -> pd.DataFrame:
        columns = ["task", "cohort", "metric", "value", "low", "high", "n", "patients"]
        return pd.concat(self._scores, ignore_index=True)[columns]

    def sections(self) -> list[Section]:
        scores = self.summary()
        shown = scores[["task", "cohort", "patients"]].assign(
            metric=scores["metric"].map(metric_name), score=with_intervals(scores)
        )
        results, methods = Section("Results", "With 95% intervals.", shown), "\n\n".join(self.methods)
        return [results, *self.panels, *self._slide_sections(), *self._parts, Section("Methods", methods)]

    def _slide_sections(self) -> list[Section]:
        if not self._slides:
            return []
        slides = pd.concat(self._slides).drop_duplicates(["cohort", "slide_id", "encoder"], keep="last")
        counts = slides.assign(**{name: slides["status"] == name for name in ("done", "empty", "failed")})
        counts = counts.groupby(["cohort", "encoder"], sort=False).agg(
            slides=("slide_id", "size"), **{name: (name, "sum") for name in ("done", "empty", "failed", "tiles")}
        )
        out = slides.loc[slides["status"] != "done", ["cohort", "slide_id", "status", "reason"]].drop_duplicates()
        sections = [Section("Slides", "check/ has a preview of each.", counts.reset_index())]
        if len(out):
            sections.append(Section("Slides that were left out", table=out, level=3))
        return sections
