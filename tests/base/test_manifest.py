import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pulmo_ray.base import locks, storage
from pulmo_ray.base.documents import Format
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.locks import Share, locked
from pulmo_ray.base.manifest import output_folder


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return str(tmp_path / "out") if request.param == "disk" else request.getfixturevalue("bucket")


def write(folder, files, command="evaluate"):
    with output_folder(folder, command, files) as output:
        for path, text in files.items():
            output.write(path, text.encode())


def contents(folder):
    return {file.url.removeprefix(f"{folder}/"): storage.read(file.url).decode() for file in storage.list_files(folder)}


def in_another_process(code, folder):
    head = "import os, sys, time; from pulmo_ray.base.manifest import output_folder; folder = sys.argv[1]\n"
    return subprocess.Popen([sys.executable, "-c", head + code, folder], stdout=subprocess.PIPE)


def test_only_a_commands_own_unedited_files_are_replaced_or_deleted(folder):
    storage.write(f"{folder}/figures/mine.svg", b"mine")
    write(folder, dict.fromkeys(["a.csv", "figures/old.svg", "figures/edited.svg"], "first"))
    storage.write(f"{folder}/figures/edited.svg", b"by hand")
    for files, command, cause in [
        ({"figures/mine.svg": ""}, "evaluate", "did not write"),
        ({"a.csv": ""}, "compare", "did not write"),
        ({"figures/edited.svg": ""}, "evaluate", "been edited"),
        ({"../up.csv": ""}, "evaluate", "outside"),
    ]:
        with pytest.raises(InputError, match=cause):
            write(folder, files, command)
    write(folder, {"a.csv": "second"})
    assert contents(folder) == {"a.csv": "second", "figures/edited.svg": "by hand", "figures/mine.svg": "mine"}


def test_a_failure_keeps_earlier_results_and_leaves_no_empty_folder(tmp_path):
    write(str(tmp_path / "out"), {"a.csv": "first"})
    for out in ("out", "new/deep"):
        with pytest.raises(ZeroDivisionError), output_folder(str(tmp_path / out), "evaluate", ["a.csv"], ["state"]):
            raise ZeroDivisionError
    assert contents(str(tmp_path)) == {"out/a.csv": "first"} and os.listdir(tmp_path) == ["out"]


def test_a_killed_command_neither_blocks_nor_orphans_its_files(folder):
    code = """
with output_folder(folder, "evaluate", ["a.csv", "pictures/b.png"]) as output:
    output.write("a.csv", b"half")
    output.write("pictures/b.png", b"half")
    print(flush=True)
    time.sleep(60)
"""
    with in_another_process(code, folder) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match=f"is locked: `pulmo evaluate` .*process {holder.pid}"):
            write(folder, {"c.csv": ""}, "compare")
        holder.send_signal(signal.SIGKILL)
        time.sleep(0.2)
        write(folder, {"a.csv": "whole"})
    assert contents(folder) == {"a.csv": "whole"}
    assert [file.url.rpartition("/")[2] for file in storage.list_files(f"{folder}/.pulmo")] == ["evaluate.json"]


def test_of_those_that_come_at_once_exactly_one_gets_the_lock(folder):
    start, tried = threading.Barrier(6), threading.Barrier(6)

    def attempt(_):
        start.wait()
        try:
            with locked(folder, "train"):
                tried.wait()
                return True
        except InputError:
            tried.wait()
            return False

    with ThreadPoolExecutor(6) as pool:
        assert [sum(pool.map(attempt, range(6))) for _ in range(3)] == [1, 1, 1]


def test_a_lock_from_another_machine_holds_while_its_heart_beats(folder, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(locks, "SILENT_S", 1.0)
    machines = iter(range(10**6))
    monkeypatch.setattr(locks, "_machine", lambda: str(next(machines)))
    with locked(folder, "train"):
        left = {file.url: storage.read_if_there(file.url) for file in storage.list_files(f"{folder}/.pulmo")}
        with pytest.raises(InputError, match="is locked"):
            write(folder, {"a.csv": ""})
    for url, data in left.items():
        storage.write(url, data)
    write(folder, {"a.csv": "taken over"})
    assert contents(folder) == {"a.csv": "taken over"}


def test_shares_of_a_folder(tmp_path):
    def take(group, terms, *items):
        return locked(str(tmp_path), "extract", [Share(group=group, terms=terms, items=items)])

    with take("uni", "128", "a", "b"), take("uni", "128", "c"), take("virchow", "112", "a"):
        for other in (take("uni", "128", "b"), take("uni", "256", "d"), locked(str(tmp_path), "train")):
            with pytest.raises(InputError, match="is locked"), other:
                pass


def test_older_formats_are_migrated_and_only_newer_ones_refused():
    third = Format(3, {1: lambda old: {"size": old["length"]}}, checksum_since=3)
    for data in (b'{"format": 1, "length": 2}', b'{"format": 2, "size": 2}', third.encode({"size": 2})):
        assert third.decode(data, "x") == {"size": 2}
    with pytest.raises(InputError, match=r"x has format 4.*Upgrade"):
        third.decode(b'{"format": 4}', "x")
    with pytest.raises(ValueError, match="has changed"):
        third.decode(json.dumps(json.loads(third.encode({"size": 2})) | {"size": 3}).encode(), "x")
