"""The manual's commands and the notebooks, run as they are written."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from pulmo_ray.pipelines.runtime.session import private_environment
from pulmo_ray.slides.generate import generate_cohort
from tests.support import read_csv

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("training", "predicting", "sweeps", "studies"))]


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_documented_commands_run(cluster, pulmo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (slides, table, patients) in enumerate([("slides", "clinical.xlsx", 15), ("new", "new.csv", 4)]):
        generate_cohort(str(made := tmp_path / str(seed)), patients, 4, seed=seed)
        shutil.move(made / "slides", slides)
        rows = read_csv(made / "labels.csv").assign(diagnosis=lambda r: r["pattern"], months=lambda r: r["age"], died=1)
        rows.to_csv(table, index=False) if seed else rows.to_excel(table, index=False)
    Path("study.yaml").write_text(blocks("docs/studies.md", "yaml")[0])
    commands = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in commands if line.startswith("pulmo ")]
    assert len(commands) >= 12
    for command in commands:
        pulmo(*command)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            assert (target := page.parent / path).exists(), (page, path)
            if anchor:
                assert anchor in [
                    re.sub(r"\W+", "-", title.lower()) for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
                ]


@pytest.mark.timeout(600)
def test_the_notebooks_run_quietly_and_are_committed_without_outputs(cluster, tmp_path):
    # The kernels join the tests' Ray, which saves starting one for each cell.
    env = os.environ | private_environment() | {"RAY_ADDRESS": sys.modules["ray"].get_runtime_context().gcs_address}
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    assert len(paths) == 3
    for path in paths:
        notebook = nbformat.read(path, 4)
        assert not any(cell.get("outputs") for cell in notebook.cells)
        NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute(env=env)
        printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
        assert "warn" not in printed.lower()
    assert (tmp_path / "work/adapted/adapter_model.safetensors").exists()
