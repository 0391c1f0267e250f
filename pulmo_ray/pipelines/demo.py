"""`pulmo demo`: a generated cohort -> extract -> train -> evaluate."""

import sys

from pulmo_ray.base import storage
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.config.train import DemoConfig
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.pipelines.api import FUNCTIONS
from pulmo_ray.pipelines.runtime.session import ray_session
from pulmo_ray.slides.generate import generate_cohort

_PATIENTS, _TILES, _ENCODER = 40, 16, "resnet50"


def run(config: DemoConfig) -> Outcome:
    cohort, store, result = (storage.join(config.out, name) for name in ("cohort", "store", "run"))
    labels = storage.join(cohort, "labels.csv")
    resolve_encoders([_ENCODER])
    if not storage.stat(labels):
        print(f"Generating {_PATIENTS} slides, with a glandular or a solid pattern.", file=sys.stderr)
        generate_cohort(cohort, _PATIENTS, _TILES)
    with ray_session():
        print(f"Extracting features with {_ENCODER}.", file=sys.stderr)
        extracted = FUNCTIONS["extract"](storage.join(cohort, "slides"), encoder=_ENCODER, out=store)
        print("Cross-validating ABMIL.", file=sys.stderr)
        trained = FUNCTIONS["train"](store, labels=labels, target="pattern", out=result)
    FUNCTIONS["evaluate"](storage.join(result, "predictions.csv"), out=config.out)
    lines = [extracted.summary, trained.summary, f"Report:      {storage.join(config.out, 'report.html')}"]
    lines.append("The cohort is generated: its score shows that the pipeline works, and nothing about patients.")
    return Outcome("\n".join(lines), trained.table, extracted.failures)
