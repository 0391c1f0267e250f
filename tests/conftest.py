import os
import shutil
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from pulmo_ray.cli.main import main
from pulmo_ray.pipelines.runtime.session import IN_PROCESS, ray_session
from pulmo_ray.pipelines.runtime.session import environment as set_environment
from pulmo_ray.slides.generate import generate_cohort
from tests import s3
from tests.support import save_timm_folder

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_ray" in item.fixturenames or item.get_closest_marker("own_ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session", autouse=True)
def environment(request, tmp_path_factory):
    """Set before Ray starts, so that its workers have it too. Every bucket is on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_ADDRESS", "PULMO_CLOUD"))]:
            patch.delenv(name)
        values = {"PULMO_CACHE": str(tmp_path_factory.mktemp("cache")), **s3.client_environment(s3.free_port())}
        values[IN_PROCESS] = "0" if request.config.option.markexpr.startswith("accept") else "1"
        values["MLFLOW_DISABLE_TELEMETRY"] = "true"
        for name, value in values.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("PULMO_TEST_DATA"):
        pytest.skip("PULMO_TEST_DATA is not set")
    return Path(os.environ["PULMO_TEST_DATA"])


@pytest.fixture(scope="session")
def on_ray(environment):
    """A context in which work goes to the one real Ray that the tests share. Elsewhere it is done in process."""

    @contextmanager
    def using_ray():
        with set_environment({IN_PROCESS: "0"}):
            yield

    with ExitStack() as stack:
        with using_ray():
            stack.enter_context(ray_session(num_cpus=4))
        yield using_ray


@pytest.fixture
def cluster(on_ray):
    with on_ray():
        yield


@pytest.fixture(scope="session")
def server(environment, tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not on PATH")
    with s3.running(tmp_path_factory.mktemp("s3")) as proxy:
        yield proxy


@pytest.fixture
def bucket(server, tmp_path):
    server.gets.clear()
    return f"s3://{s3.BUCKET}/{tmp_path.name}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a one-block ViT of random weights."""
    return save_timm_folder(tmp_path_factory.mktemp("encoders") / "tiny", seed=0)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Sixteen generated slides, and labels.csv."""
    generate_cohort(str(root := tmp_path_factory.mktemp("cohort")), patients=16, tiles=6)
    return root


@pytest.fixture(scope="session")
def unpacked_version_1(tmp_path_factory):
    with tarfile.open(Path(__file__).parent / "specimens/version_1.tar.xz") as archive:
        archive.extractall(root := tmp_path_factory.mktemp("version_1"), filter="data")
    return root


@pytest.fixture
def version_1(unpacked_version_1, tmp_path, monkeypatch):
    """A copy of the folders that the first release wrote, as the working folder."""
    monkeypatch.chdir(root := shutil.copytree(unpacked_version_1, tmp_path / "version_1"))
    return root


@pytest.fixture
def pulmo(capsys):
    """Run the command in this process, and require its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run
