"""`pulmo demo`: two generated cohorts and a study file -> `pulmo run`."""

from pulmo_ray.base import storage
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.study import DemoConfig, RunConfig
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.pipelines import run as study
from pulmo_ray.slides.generate import generate_cohort

_PATIENTS, _TILES = {"cohort": 80, "external": 40}, 6
STUDY = """\
# For your own data, copy this file to a new folder, and change it there.
note: The cohorts are generated. Their scores show that the pipeline works, and nothing about patients.
out: .
cohorts:
  development: {slides: cohort/slides, labels: cohort/labels.csv}
  hospital_b: {slides: external/slides, labels: external/labels.csv}
encoders: [resnet50]
tasks:
  mutation: {target: mutation, by: [site], covariates: [age]}  # A faint signal.
  pattern: {target: pattern}  # An easy one.
"""


def run(config: DemoConfig) -> Outcome:
    resolve_encoders(["resnet50"])
    for seed, (name, patients) in enumerate(_PATIENTS.items()):
        if not storage.stat(storage.join(config.out, name, "labels.csv")):
            say(f"Generating {patients} slides, with a glandular or a solid pattern.")
            generate_cohort(storage.join(config.out, name), patients, _TILES, seed=seed, prefix="GH"[seed])
    if not storage.stat(url := storage.join(config.out, "study.yaml")):
        storage.write(url, STUDY.encode())
    return study.run(RunConfig(study=url, out=config.out))
