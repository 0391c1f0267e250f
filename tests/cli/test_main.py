import inspect
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import pulmo_ray
from pulmo_ray.base.errors import InputError
from pulmo_ray.config.options import flag
from pulmo_ray.config.verbs import VERBS
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.mil.registry import AGGREGATORS
from pulmo_ray.pipelines.runtime import session
from pulmo_ray.pipelines.runtime.session import IN_PROCESS, private_environment
from tests.s3 import client_environment
from tests.support import make_slide, random_classified, toy_cohort

ROOT = Path(__file__).parents[2]
PROBE = """
import sys
from pulmo_ray.cli.main import main
try:
    sys.exit(main(sys.argv[1:]))
finally:
    print("imported:", *(name for name in ("ray", "torch", "pandas") if name in sys.modules))
"""


@pytest.fixture(autouse=True)
def with_ray(monkeypatch):
    monkeypatch.setenv(IN_PROCESS, "0")


def alone(*arguments, **how):
    done = subprocess.run([sys.executable, "-c", PROBE, *map(str, arguments)], **how, capture_output=True, text=True)
    return done, done.stdout.rpartition("imported:")[2].split()


def test_help_imports_nothing_heavy(tmp_path):
    done, imported = alone("--help", cwd=tmp_path)
    assert (done.returncode, imported) == (0, []) and "extract" in done.stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("extract nowhere --encoder resnet50 --out out", "nowhere: no such file"),
        ("extract labels.svs --encoder resnet5 --out out", "Did you mean 'resnet50'"),
        ("train store --labels other.csv --target label --out out", "matches no slide"),
        ("train store --labels labels.csv --target label --fols 3 --out out", "Did you mean '--folds'"),
        ("train store --labels labels.csv --target label --folds one --out out", "--folds one"),
    ],
)
def test_bad_input_is_one_line_before_ray_starts(tmp_path, command, cause):
    toy_cohort(tmp_path, patients=4)
    (tmp_path / "labels.svs").touch()
    (tmp_path / "other.csv").write_text("slide_id,patient_id,label\nx,x,a\ny,y,b\n")
    done, imported = alone(*command.split(), cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1
    assert "ray" not in imported and not (tmp_path / "out").exists()


def test_a_small_evaluation_needs_neither_ray_nor_torch(tmp_path):
    random_classified(np.random.default_rng(0), 200).frame().to_csv(tmp_path / "p.csv", index=False)
    done, imported = alone("evaluate", "p.csv", "--out", "out", cwd=tmp_path)
    assert (done.returncode, done.stderr, imported) == (0, "", ["pandas"])


@pytest.mark.own_ray
def test_on_its_own_ray_the_command_is_quiet_and_leaves_only_its_output(tmp_path, tiny):
    make_slide(tmp_path / "a.svs")
    done, _ = alone("extract", "a.svs", "--encoder", tiny, "--out", "store", cwd=tmp_path)
    assert done.returncode == 0 and "12 tiles" in done.stdout
    assert all(line.startswith("extract:") for line in done.stderr.splitlines()), done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.svs", "store"]


def test_the_command_joins_a_cluster_that_is_on_loopback(cluster, tmp_path, tiny):
    make_slide(tmp_path / "a.svs")
    env = os.environ | private_environment() | {"RAY_ADDRESS": sys.modules["ray"].get_runtime_context().gcs_address}
    done, _ = alone("extract", "a.svs", "--encoder", tiny, "--out", "store", cwd=tmp_path, env=env, timeout=120)
    assert done.returncode == 0 and "12 tiles" in done.stdout, done.stderr


def test_ray_listens_on_loopback_only(cluster):
    listening = [c for p in psutil.Process().children(recursive=True) for c in _connections(p) if c.status == "LISTEN"]
    assert listening and {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def _connections(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []


def test_python_has_the_same_verbs_and_errors():
    for verb in VERBS:
        assert inspect.signature(getattr(pulmo_ray, verb.name)).parameters.keys() == verb.fields.keys()
    with pytest.raises(pulmo_ray.InputError, match="Did you mean 'encoder'"):
        pulmo_ray.extract("slides", encodr="uni", out="store")


def test_doctor_proves_a_node_and_gives_a_remedy_for_what_fails(pulmo, monkeypatch):
    monkeypatch.setenv(IN_PROCESS, "1")
    small = replace(CATALOGUE["kaiko-s16"], arguments={"depth": 1})
    for name in ("resnet50", "kaiko-s16"):
        monkeypatch.setitem(CATALOGUE, name, small)
    monkeypatch.setattr("pulmo_ray.checks.device.Mamba", lambda width: 1 / 0)
    done = pulmo("doctor", "--run", "--offline", "--device", "cpu", status=1)
    assert len(re.findall(r"ok: .* (tiles/s|ms)", done.out)) == 6
    assert re.search(r"failed: .*scan: ZeroDivisionError.* numba", done.err)


def test_list_and_doctor(pulmo):
    assert {line.split()[0] for line in pulmo("list").out.splitlines() if line} >= {*CATALOGUE, *AGGREGATORS}
    assert re.search(r"openslide +ready", pulmo("doctor", "--offline").out)


def test_the_docs_name_only_flags_that_exist():
    flags = {flag(name) for verb in VERBS for name in verb.fields} | {"--help"}
    # Of other programs.
    flags |= {"--bucket", "--logdir", "--runtime-env", "--working-dir", "--from", "--to"}
    flags |= {"--nodes", "--gpus-per-node", "--cpus-per-task"}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", page.read_text())) <= flags, page


@pytest.mark.parametrize(
    "command",
    [
        "evaluate survival.csv",
        "check slides.csv",
        "extract slides.csv --encoder uni",
        "readers analyse results.csv",
        "train store --labels labels.csv --target label --splits splits.csv",
    ],
)
def test_no_result_overwrites_an_input(pulmo, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").symlink_to(tmp_path)
    assert "would overwrite it" in pulmo(*command.split(), "--out", "here", status=2).err


@pytest.mark.parametrize("variable", ["PULMO_CACHE", "RAY_TMPDIR"])
def test_a_folder_that_cannot_be_written_is_named(tmp_path, variable):
    (tmp_path / "file").touch()
    env = os.environ | {variable: str(tmp_path / "file/below")}
    done, _ = alone("check", make_slide(tmp_path / "a.svs"), "--out", tmp_path / "out", env=env)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "file/below" in done.stderr and variable in done.stderr


def test_a_full_folder_for_ray_is_named(monkeypatch):
    monkeypatch.setattr(session, "_LEAST_FREE_BYTES", 1e20)
    with pytest.raises(InputError, match=r"the disk is full\. Set RAY_TMPDIR"):
        session._require_room_for_ray()


@pytest.mark.own_ray
def test_sigterm_ends_a_sweep_as_ctrl_c_does(tmp_path):
    store, labels = toy_cohort(tmp_path)
    flags = ["--labels", labels, "--target", "label", "--aggregator", "abmil", "--space", "patience=5,6,7,8,9"]
    command = [sys.executable, "-m", "pulmo_ray", "sweep", store, *flags, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not any(tmp_path.glob("out/trials/*.json")) and process.poll() is None:
            time.sleep(0.1)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and said.splitlines()[-1].startswith("pulmo: interrupted") and "***" not in said
    assert not any(tmp_path.glob("out/.pulmo/*.lock"))


def test_ctrl_c_is_heard_while_a_server_is_silent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = os.environ | client_environment(silent.getsockname()[1])
        command = [sys.executable, "-m", "pulmo_ray", "evaluate", "s3://lab/predictions.csv", "--out", tmp_path]
        # A shell's background job ignores Ctrl-C, and passes that on to its children.
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        options = {"env": env, "stderr": subprocess.PIPE, "text": True, "preexec_fn": heed}
        with subprocess.Popen(command, **options) as process, silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert "interrupted" in process.communicate(timeout=20)[1] and process.returncode == 130
