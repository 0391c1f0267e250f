import json
import shutil
from pathlib import Path

import pytest
import yaml

import pulmo_ray
from pulmo_ray.config.study import RunConfig
from pulmo_ray.pipelines import demo
from pulmo_ray.slides.generate import generate_cohort
from pulmo_ray.study.study import read_study
from tests.support import in_browser, read_csv, save_timm_folder

JOBS = Path(__file__).parents[2] / "jobs"
STUDY = """\
out: out
cohorts:
  development: {slides: slides, labels: labels.csv}
encoders: [tiny]
aggregators: [mean]
folds: 2
tasks:
  pattern:
    target: pattern
    epochs: 1
"""


@pytest.fixture
def study(cohort, tiny, tmp_path):
    for name, target in [("slides", cohort / "slides"), ("labels.csv", cohort / "labels.csv"), ("tiny", tiny)]:
        (tmp_path / name).symlink_to(target)

    def write(old="", new=""):
        (tmp_path / "study.yaml").write_text(STUDY.replace(old, new) if old else STUDY + new)
        return tmp_path / "study.yaml"

    return write


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("aggregators", "agregators", "line 5: unknown key 'agregators'. Did you mean 'aggregators'?"),
        ("epochs", "epoch", "line 10: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("epochs: 1", "epochs: many", "line 10: --epochs many"),
        ("[mean]", "[meen]", "line 5: Unknown aggregator 'meen'"),
        ("[tiny]", "[virchov]", "line 4: Unknown encoder 'virchov'"),
        ("target: pattern", "target: patern", "line 9: "),
        ("folds: 2", "folds: 2\nfolds: 3", "line 7: 'folds' is there twice"),
        ("folds: 2", "folds: [2", "not valid YAML"),
        (
            "labels.csv}",
            "labels.csv}\n  b: {slides: slides, labels: labels.csv}",
            "line 4: this cohort is not external",
        ),
        ("slides: slides", "slides: nowhere", "line 3: "),
        ("out: out\n", "", "'out' is missing"),
        ("", "pretrain: {steps: 2}", "line 11: every slide is of a patient who is tested"),
        ("out: out", "out: [a, b]", "line 1: write one value"),
        ("labels.csv}", "out/summary.csv}", "would overwrite it"),
        (
            "labels.csv}\nencoders: [tiny]\naggregators: [mean]\nfolds: 2\ntasks:",
            "labels.csv, target: x}\nencoders: [tiny]\ntasks:\n  b: {target: site}",
            "several tasks",
        ),
        ("", "  ../up: {target: pattern}", "cannot name a folder"),
        ("", "  other: {target: site, by: [nothing]}", "line 11: "),
    ],
)
def test_a_fault_is_refused_with_its_line_before_any_work(study, pulmo, tmp_path, old, new, words):
    assert words in pulmo("run", study(old, new), status=2).err
    assert not (tmp_path / "out").exists()


def test_values_stay_as_typed_and_a_tasks_split_replaces_the_studys(study):
    extra = "    positive: no\n    holdout: 0.2\n    space: {learning-rate: [1e-4, 0.001]}\n    classes: [007, 1.10]\n"
    sweep = read_study(RunConfig(study=study("", extra))).tasks["pattern"].sweep
    assert (sweep.positive, sweep.holdout, sweep.classes) == ("no", 0.2, ["007", "1.10"])
    assert sweep.space == ["learning-rate=1e-4,0.001"]
    file = study("folds: 2\ntasks:\n  pattern:", "holdout_by: site\ntasks:\n  pattern:\n    folds: 3")
    sweep = read_study(RunConfig(study=file)).tasks["pattern"].sweep
    assert (sweep.holdout_by, sweep.folds) == ("site", 3)


def test_a_changed_setting_redoes_what_depends_on_it(study, pulmo, tmp_path):
    def times():
        files = (tmp_path / "out").rglob("*")
        return {f: f.stat().st_mtime_ns for f in files if f.suffix in (".parquet", ".png") or f.parent.name == "trials"}

    planned = pulmo_ray.run(study(), dry_run=True).summary
    assert "2 trials" in planned and not (tmp_path / "out").exists()
    pulmo("run", study())
    assert f"16 slides, {read_csv(tmp_path / 'out/stores/development/slides.csv')['tiles'].sum()} tiles" in planned
    assert set(pulmo_ray.run(study(), dry_run=True).table["state"]) == {"done"}
    first = times()
    pulmo("run", study("epochs: 1", "epochs: 2"))
    assert times().items() > first.items() and {file.parent.name for file in times().keys() - first} == {"trials"}
    assert "16 slides to run" in pulmo_ray.run(study("folds: 2", "folds: 2\ntile_um: 200"), dry_run=True).summary
    assert json.loads((tmp_path / "out/settings.json").read_text())["tasks"]["pattern"]["epochs"] == 2
    (tmp_path / "fewer.csv").write_text("path\n" + "".join(f"slides/G{n:03d}-1.svs\n" for n in range(12)))
    assert pulmo_ray.run(study("slides: slides", "slides: fewer.csv")).table["patients"].item() == 12


def test_every_study_in_jobs_is_valid_and_the_demos_is_its_own(tmp_path):
    names = {path.name for path in JOBS.glob("*.yaml")} - {"rayjob.yaml", "runtime_env.yaml"}
    assert names == {"demo.yaml", "hila-mil.yaml", "pulmofoundation.yaml"}
    assert all(read_study(RunConfig(study=JOBS / name)).tasks for name in names)
    assert yaml.safe_load(
        (JOBS / "demo.yaml").read_text().replace("../pulmo-demo/", "").replace("../pulmo-demo", ".")
    ) == yaml.safe_load(demo.STUDY)


def toy(name, root, cohort, columns, **changes):
    """A paper's study, with generated slides in place of its cohorts."""
    generate_cohort(str(root / "b"), 6, 4, seed=1, prefix="H")
    study = yaml.safe_load((JOBS / name).read_text())
    for (key, entry), folder in zip(study["cohorts"].items(), (cohort, root / "b"), strict=True):
        labels = read_csv(folder / "labels.csv")
        labels.assign(**{column: make(labels) for column, make in columns.items()}).to_csv(
            root / f"{key}.csv", index=False
        )
        entry.update(slides=str(folder / "slides"), labels=f"{key}.csv")
    small = {"out": "out", "epochs": 1, "resamples": 100, "permutations": 100}
    study = {key: value for key, value in (study | small | changes).items() if value is not None}
    (root / name).write_text(yaml.safe_dump(study, sort_keys=False))
    return root / name


def test_the_hila_protocol_at_toy_size(cluster, cohort, tiny, pulmo, tmp_path):
    classes = ["negative", "ITC", "micro", "macro"]
    columns = {
        "metastasis": lambda rows: [classes[n % 4] for n in rows.index],
        "cancer_type": lambda rows: rows["site"] + " <i>",
    }
    encoders = [str(tiny), str(save_timm_folder(tmp_path / "second", 1))]
    pulmo("run", toy("hila-mil.yaml", tmp_path, cohort, columns, encoders=encoders, folds=2))
    assert list(read_csv(tmp_path / "out/tasks/metastasis/leaderboard.csv")["status"]) == ["done"] * 14
    assert list(read_csv(tmp_path / "out/summary.csv")["patients"]) == [16, 6]
    (alone := tmp_path / "alone").mkdir()
    seen = in_browser(Path(shutil.copy(tmp_path / "out/report.html", alone)), tmp_path)
    assert len(seen["widths"]) > 12 and all(seen["widths"]) and seen["overflow"] == 0
    for words in (
        "Leaderboard",
        "Where the model looked",
        "metastasis on hospital_b",
        "A <i>",
        "2-fold cross-validation",
    ):
        assert words in seen["text"]


def test_the_pulmofoundation_protocol_at_toy_size(cohort, tiny, pulmo, tmp_path):
    """It pretrains on a folder that holds the tested slides, and a renamed copy of each."""
    shutil.copytree(cohort / "slides", archive := tmp_path / "archive")
    for slide in (cohort / "slides").iterdir():
        shutil.copy(slide, archive / f"copy of {slide.name}")
    columns = {
        "specimen": lambda rows: ["resection", "resection", "biopsy", "biopsy"] * 4 if len(rows) == 16 else "resection",
        **dict.fromkeys(["malignancy", "subtype"], lambda rows: rows["pattern"]),
        "months": lambda rows: rows["age"],
        "died": lambda rows: 1,
    }
    tasks = yaml.safe_load((JOBS / "pulmofoundation.yaml").read_text())["tasks"]
    tasks["frozen"]["where"] = "specimen=biopsy"
    pretrain = {"slides": "archive", "encoder": str(tiny), "steps": 2, "batch": 4, "prototypes": 16}
    changes = {"encoders": [str(tiny)], "aggregators": ["abmil"], "weights": None, "pretrain": pretrain, "tasks": tasks}
    pulmo("run", study := toy("pulmofoundation.yaml", tmp_path, cohort, columns, **changes))
    assert len(read_csv(tmp_path / "out/summary.csv")) == 6
    seen = json.loads(next((tmp_path / "out/pretrain").glob("*/adapted/pretraining.json")).read_text())["seen"][
        "slides"
    ]
    tested = {name for task in tasks for name in read_csv(tmp_path / f"out/tasks/{task}/predictions.csv")["sample_id"]}
    assert {name.removeprefix("copy of ").upper() for name in seen} == {f"G{n:03d}-1" for n in range(16)} - tested
    assert read_csv(tmp_path / "out/tasks/survival/leaderboard.csv")["encoder"].str.startswith("adapted-").sum() == 1

    [adapter] = (tmp_path / "out/pretrain").glob("*/adapted/adapter_model.safetensors")
    written = adapter.stat().st_mtime_ns
    for slide in archive.iterdir():
        slide.touch()
    pulmo("run", study)
    assert [path.stat().st_mtime_ns for path in (tmp_path / "out/pretrain").rglob(adapter.name)] == [written]
    assert set(pulmo_ray.run(study, dry_run=True).table["state"]) == {"done"}
