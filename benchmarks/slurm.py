"""Runs the job script of docs/distributed.md under a real Slurm, on this machine's loopback.

    python benchmarks/slurm.py

Needs root, the `mpi` extra, and Debian's slurmctld, slurmd, slurm-client and munge. The daemons run
from a temporary folder. The job gets SIGUSR1, requeues itself, and must end as an unbroken run.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kill_and_resume import CONFIG, outcome, train

LENGTH = 120
SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,bf_interval=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 State=UNKNOWN
PartitionName=p Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def output_of(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.stdout


def wait_until(condition: Callable[[], object], what: str, logs: Path) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            texts = (f"{file.name}:\n{file.read_text()[-2000:]}" for file in logs.glob("*.out"))
            raise SystemExit("\n".join([*texts, f"waited in vain for {what}"]))
        time.sleep(0.2)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[None]:
    host, ports = socket.gethostname().split(".")[0], (free_port(), free_port())
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, ports=ports, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with contextlib.ExitStack() as daemons:
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = daemons.enter_context(open(folder / f"{command[0]}.out", "w"))
            daemon = daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists, "munge", folder)
        wait_until(lambda: "idle" in output_of("sinfo"), "the node", folder)
        daemons.callback(output_of, "scancel", "--partition=p")
        yield


def documented_script() -> str:
    """For one node without GPUs."""
    page = (Path(__file__).parents[1] / "docs" / "distributed.md").read_text()
    (script,) = re.findall(r"(?s)```bash\n(.*?)```", page)
    return re.sub(r"--nodes=.*", "--nodes=1 --ntasks-per-node=2 --cpus-per-task=1", script)


def run_job(folder: Path) -> Path:
    (folder / "job.sh").write_text(documented_script())
    job = subprocess.check_output(["sbatch", "--parsable", "job.sh"], text=True).strip()
    out = folder / "runs" / job

    def state() -> str:
        return output_of("scontrol", "show", "job", job)

    wait_until(lambda: any(out.glob("snapshot_iter_*")), "a snapshot", folder)
    subprocess.run(["scancel", "--signal=USR1", job], check=True)
    wait_until(lambda: "Restarts=1" in state() and "=PENDING" in state(), "the requeue", folder)
    wait_until(lambda: re.search("JobState=(COMPLETED|FAILED)", state()), "the end", folder)
    log = (folder / f"slurm-{job}.out").read_text()
    if "JobState=COMPLETED" not in state() or not (resumed := re.search("Resuming.*", log)):
        raise SystemExit(f"{log}\nthe job failed, or did not resume")
    print(f"{output_of('sinfo', '--version').strip()}: signalled and requeued. {resumed[0]}")
    return out


def check_messages() -> None:
    """Under Slurm's default, which connects no ranks."""
    plain = ("srun", "--ntasks=2", "chainer-det")
    subprocess.run([*plain, "info"], check=True, stdout=subprocess.DEVNULL)
    if "srun --mpi=pmi2" not in (message := output_of(*plain, "train", "exp.yaml")):
        raise SystemExit(f"{message}\nthe message does not say how to launch")


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        folder = Path(name)
        (folder / "exp.yaml").write_text(CONFIG.format(length=LENGTH))
        train(folder / "exp.yaml", folder / "unbroken", 2)
        with cluster(folder):
            check_messages()
            out = run_job(folder)
        if outcome(out, LENGTH) != outcome(folder / "unbroken", LENGTH):
            raise SystemExit("the requeued run differs from the unbroken one")
    print("It ended bit-identical to an unbroken run under mpiexec.")


if __name__ == "__main__":
    main()
