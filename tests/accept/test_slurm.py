"""jobs/slurm.sbatch on a real SLURM: two nodes that are both this machine, on loopback. It needs root and slurm-wlm."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from pulmo_ray.slides.generate import generate_cohort
from tests.s3 import free_port

pytestmark = pytest.mark.accept
SCRIPT = Path(__file__).parents[2] / "jobs/slurm.sbatch"
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={root}/munge,cred_expire=20
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/controller.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/controller.log
SlurmdLogFile={root}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=12000
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=12000
PartitionName=all Nodes=a,b Default=YES
"""
STUDY = """
cohorts:
  development: {{slides: cohort/slides, labels: cohort/labels.csv}}
encoders: [{tiny}]
aggregators: [mean, abmil]
precision: fp32
tasks:
  pattern: {{target: pattern, folds: 4, epochs: 30, patience: 30}}
"""


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


class Slurm:
    def __init__(self, environment, folder):
        self.environment, self.folder = environment, folder

    def __call__(self, *command):
        options = {"env": self.environment, "cwd": self.folder, "text": True}
        return subprocess.check_output(list(map(str, command)), **options).strip()

    def submit(self, flags, *arguments):
        return self("sbatch", "--parsable", "--cpus-per-task=1", "--mem=6000", *flags.split(), SCRIPT, *arguments)

    def facts(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def end_of(self, job):
        wait_for(lambda: self.facts(job)["JobState"] in ("COMPLETED", "FAILED"))
        print(log := (self.folder / f"pulmo-{job}.log").read_text())
        return self.facts(job), log


@pytest.fixture(scope="module")
def slurm(tmp_path_factory, tiny):
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs slurm-wlm, and root")
    folder = tmp_path_factory.mktemp("jobs")
    generate_cohort(str(folder / "cohort"), 24, 20)
    (folder / "study.yaml").write_text(STUDY.format(tiny=tiny))
    with ExitStack() as stack:
        (root := Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))).chmod(0o755)
        ports = [free_port() for _ in range(3)]
        (root / "slurm.conf").write_text(CONFIG.format(root=root, host=socket.gethostname().split(".")[0], ports=ports))
        (root / "key").write_bytes(os.urandom(64))
        (root / "key").chmod(0o600)
        environment = os.environ | {"SLURM_CONF": str(root / "slurm.conf"), "PULMO_NODE_ADDRESS": "127.0.0.1"}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        munge = ["munged", "-F", "-f", f"--socket={root}/munge", f"--key-file={root}/key"]
        munge += [f"--pid-file={root}/munge.pid", f"--seed-file={root}/seed"]
        for command in [munge, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "a"], ["slurmd", "-D", "-N", "b"]]:
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)
            time.sleep(1)
        cluster = Slurm(environment, folder)
        stack.callback(cluster, "scancel", "--partition=all")
        wait_for(lambda: cluster("sinfo", "--noheader", "--format=%t %D") == "idle 2", 60)
        yield cluster


def raylets(job):
    """The command lines of a job's Ray nodes."""
    found = [own.info for own in psutil.process_iter(["name", "cmdline", "environ"]) if own.info["name"] == "raylet"]
    return [" ".join(own["cmdline"]) for own in found if (own["environ"] or {}).get("SLURM_JOB_ID") == job]


def test_a_requeued_study_gives_the_same_predictions_as_the_one_that_shares_its_node(slurm):
    whole, broken = (slurm.submit("--nodelist=a", "run", "study.yaml", "--out", out) for out in ("whole", "broken"))
    wait_for(lambda: raylets(whole) and raylets(broken))
    assert all(",CPU,1," in raylets(job)[0] for job in (whole, broken))
    wait_for(lambda: list(slurm.folder.glob("broken/tasks/pattern/trials/*.json")))
    slurm("scancel", "--batch", "--signal=USR1", broken)  # What SLURM sends before the time limit.
    ends = [slurm.end_of(job) for job in (whole, broken)]
    assert [(facts["JobState"], facts["Restarts"]) for facts, _ in ends] == [("COMPLETED", "0"), ("COMPLETED", "1")]
    assert "is requeued" in ends[1][1] and not any("Traceback" in log for _, log in ends)
    first, second = ((slurm.folder / out / "tasks/pattern/predictions.csv").read_bytes() for out in ("whole", "broken"))
    assert first == second and first.count(b"\n") == 25 and not raylets(whole) + raylets(broken)


def test_a_failing_command_fails_the_job_with_its_status(slurm):
    facts, log = slurm.end_of(slurm.submit("", "run", "absent.yaml"))
    assert (facts["JobState"], facts["ExitCode"]) == ("FAILED", "2:0") and "absent.yaml" in log


def test_two_nodes_make_one_cluster_and_leave_nothing_running(slurm, tiny):
    job = slurm.submit("--nodes=2", "extract", "cohort/slides", "--encoder", tiny, "--out", "store")
    wait_for(lambda: len(raylets(job)) == 2 or slurm.facts(job)["JobState"] == "FAILED")
    facts, log = slurm.end_of(job)
    assert facts["JobState"] == "COMPLETED" and "slides: 24 done" in log and "error" not in log and not raylets(job)
