"""The manual's commands and the notebooks."""

import os
import re
import shlex
import shutil
from pathlib import Path

import h5py
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from pulmo_ray.slides.generate import generate_cohort
from tests.support import read_csv, reader_study, save_timm_folder

ROOT = Path(__file__).parents[1]
# Later pages use what earlier ones make.
FIRST = ["README", "tutorial", "training", "predicting", "outcomes", "sweeps", "studies", "statistics"]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")], key=lambda page: [*FIRST, page.stem].index(page.stem))
# Small stand-ins for gated weights and for days of training.
SMALLER = {
    r"\b(resnet50|virchow2)\b": "./tiny",
    r"\buni\b": "./other",
    "--steps 20000 --workers 8": "--steps 2 --batch 4 --prototypes 16",
}


def blocks(kind):
    text = "".join(page.read_text() for page in PAGES)
    for pattern, stand_in in SMALLER.items():
        text = re.sub(pattern, stand_in, text)
    return re.findall(rf"^```{kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def make_inputs(tiny):
    for seed, (slides, table, patients) in enumerate([("slides", "clinical.xlsx", 15), ("new", "new.csv", 4)]):
        generate_cohort(made := str(seed), patients, 4, seed=seed, prefix="GH"[seed])
        shutil.move(f"{made}/slides", slides)
        rows = read_csv(Path(made, "labels.csv")).assign(diagnosis=lambda r: r["pattern"], months=lambda r: r["age"])
        rows.assign(died=1).to_csv(table, index=False) if seed else rows.assign(died=1).to_excel(table, index=False)
    shutil.copytree("new", "archive")
    Path("tested.csv").write_text("patient_id\nH000\n")
    Path("study.yaml").write_text(blocks("yaml")[0])
    shutil.copytree(tiny, "tiny")
    save_timm_folder(Path("other"), seed=1)
    os.makedirs("trident_job/features_uni_v1")
    with h5py.File("trident_job/features_uni_v1/a.h5", "w") as file:
        file["features"], file["coords"] = np.ones((1, 8)), np.zeros((1, 2), int)
    reads = reader_study(np.random.default_rng(0), readers=4, cases=20)
    reads.to_csv("reads.csv", index=False)
    reads[["reader"]].drop_duplicates().to_csv("readers.csv", index=False)
    rows.assign(case=rows["patient_id"], truth=rows["pattern"]).to_csv("cases.csv", index=False)


def test_the_documented_commands_run(pulmo, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_inputs(tiny)
    for server in ("view", "readers_serve"):
        monkeypatch.setattr(f"pulmo_ray.pipelines.{server}.wait_until_stopped", lambda: None)
    lines = [line for block in blocks("sh") for line in block.splitlines() if line.startswith("pulmo ")]
    assert len(lines) >= 22
    # Commands in `text` blocks need gated weights, or take minutes. Other tests run their like.
    unrun = [line.split()[1] for block in blocks("text") for line in block.splitlines() if line.startswith("pulmo ")]
    assert sorted(unrun) == ["doctor", "download"]
    for line in lines:
        pulmo(*shlex.split(line, comments=True)[1:])
    exec("\n".join(blocks("python")), names := {"__name__": "__main__"})
    assert ": AUC " in names["result"].summary and len(names["answer"].attention) == len(names["stored"])


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            assert (target := page.parent / path).exists(), (page, path)
            if anchor:
                assert anchor in [
                    re.sub(r"\W+", "-", title.lower()) for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
                ]


@pytest.mark.timeout(600)
def test_the_notebooks_run_quietly_and_are_committed_without_outputs(tmp_path):
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    assert len(paths) == 4
    for path in paths:
        notebook = nbformat.read(path, 4)
        assert not any(cell.get("outputs") for cell in notebook.cells)
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
        printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
        assert "warn" not in printed.lower()
    assert (tmp_path / "work/adapted/adapter_model.safetensors").exists()
