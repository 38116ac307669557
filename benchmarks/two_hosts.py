"""Trains on two hosts that share no run folder, kills one of them, and resumes.

    python benchmarks/two_hosts.py

Needs root, the `mpi` extra and iproute2. Each host is a network namespace with its own host name
and its own working folder, and MPI goes over TCP between them. The script then counts what a step
of each recipe sends, and estimates from that how well it would scale on GPUs.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kill_and_resume import CONFIG, outcome, train

LENGTH = 60
HOSTS = {f"10.213.0.{number}": f"chainer-det-{os.getpid()}-{number}" for number in (1, 2)}
# Stands in for ssh: each host gets its own name, and its own folder in the place of `work`.
REMOTE_SHELL = """\
#!/bin/sh
[ "$1" = -x ] && shift
address=$1
shift
exec ip netns exec "{prefix}${{address##*.}}" unshare --uts --mount sh -c \\
    "hostname $address && mount --bind {folder}/$address {folder}/work && cd {folder}/work && $*"
"""
STEP = ["data.train={type: Shapes, length: 64, size: 64}", "model.pretrained=null"]
STEP += ["data.workers=0", "data.batch_size=2", "extensions=null", "model.min_stride=8"]
# For the estimate. A ring all-reduce sends each byte nearly twice, and nothing overlaps it.
STEP_SECONDS, HOST_CALL_SECONDS = 0.030, 100e-6
NETWORKS = {8: (100e9, 20e-6), 64: (12.5e9, 100e-6)}  # Bytes a second, and the latency of a call.


def ip(*arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments], text=True)


def kill_host(namespace: str) -> None:
    for pid in ip("netns", "pids", namespace).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def network(folder: Path) -> Iterator[None]:
    first, second = HOSTS.values()
    with contextlib.ExitStack() as made:
        for name in HOSTS.values():
            ip("netns", "add", name)
            made.callback(ip, "netns", "delete", name)
            made.callback(kill_host, name)
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        for address, name in HOSTS.items():
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
            (folder / address).mkdir()
        (folder / "work").mkdir()
        (folder / "shell").write_text(REMOTE_SHELL.format(prefix=first[:-1], folder=folder))
        (folder / "shell").chmod(0o755)
        yield


def start(folder: Path, *command: str) -> subprocess.Popen[str]:
    shell, mpiexec = str(folder / "shell"), Path(sys.executable).with_name("mpiexec")
    launch = f"{mpiexec} -launcher ssh -launcher-exec {shell} -hosts {','.join(HOSTS)} -n 2"
    return subprocess.Popen(
        [shell, next(iter(HOSTS)), launch, sys.executable, *command],
        env=os.environ | {"FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(job: subprocess.Popen[str]) -> str:
    output = job.communicate(timeout=300)[0]
    if job.returncode:
        raise SystemExit(f"{output}\nthe job failed")
    return output


def kill_and_resume(folder: Path) -> None:
    config, (first, second) = folder / "exp.yaml", HOSTS
    config.write_text(CONFIG.format(length=LENGTH))
    train(config, folder / "unbroken", 2)
    command = ("-m", "chainer_det", "train", str(config), "out=run", "--resume", "latest")
    job = start(folder, *command)
    while not any((folder / first / "run").glob("snapshot_iter_??")):
        if job.poll() is not None:
            raise SystemExit(f"{finish(job)}\nthe job ended too soon")
        time.sleep(0.01)
    killed = time.monotonic()
    kill_host(HOSTS[second])
    job.communicate(timeout=120)
    print(f"The job ended {time.monotonic() - killed:.1f} s after its second host was killed.")
    kill_host(HOSTS[first])
    if "Resuming" not in finish(start(folder, *command)) or any((folder / second).iterdir()):
        raise SystemExit("the job did not resume, or the second host wrote a file")
    if outcome(folder / first / "run", LENGTH) != outcome(folder / "unbroken", LENGTH):
        raise SystemExit("the resumed run differs from the unbroken one")
    print("Resumed, it ended bit-identical to an unbroken run on one host.")


def count_on_a_rank(recipe: str) -> None:
    """Prints the sizes of a step's all-reduces, its other calls, and the bytes on the link."""
    import chainer_det
    from chainer_det.kernels.plug import use_kernels

    trainer = chainer_det.build_trainer(chainer_det.load_config(recipe, [*STEP, "out=" + recipe]))
    comm, sizes, calls = trainer.updater.comm, [], []

    class Counting(type(comm.mpi_comm)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> object:
            if name in ("allreduce", "allgather", "bcast", "gather", "Bcast", "Barrier"):
                calls.append(name)
            return super().__getattribute__(name)

        def Allreduce(self, sent: object, received: memoryview) -> None:
            sizes.append(received.nbytes)
            super().Allreduce(sent, received)

    sent = Path("/sys/class/net/eth0/statistics/tx_bytes")
    with use_kernels(), trainer.reporter.scope({}):
        trainer.updater.update()
        comm.mpi_comm, before = Counting(comm.mpi_comm), int(sent.read_text())
        trainer.updater.update()
    counts = {"sizes": sizes, "n_other": len(calls)}
    comm.mpi_comm.Barrier()
    if comm.rank == 0:
        print(json.dumps(counts | {"on_link": int(sent.read_text()) - before}))


def report_traffic(folder: Path, recipe: str) -> None:
    counts = json.loads(finish(start(folder, os.path.abspath(__file__), recipe)).splitlines()[-1])
    n_bytes, n_calls = sum(counts["sizes"]), len(counts["sizes"])
    print(
        f"{recipe}: {n_bytes / 1e6:.1f} MB in {n_calls} all-reduce(s), and {counts['n_other']} "
        f"calls with a few numbers; one host sent {counts['on_link'] / 1e6:.1f} MB"
    )
    for n_gpus, (bandwidth, latency) in NETWORKS.items():
        waiting = 2 * (1 - 1 / n_gpus) * n_bytes / bandwidth + n_calls * latency
        waiting += counts["n_other"] * HOST_CALL_SECONDS
        print(f"  estimate for {n_gpus} GPUs: {STEP_SECONDS / (STEP_SECONDS + waiting):.0%}")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name, network(Path(name)):
        kill_and_resume(Path(name))
        for recipe in ("ssd_resnet18", "finetune"):
            report_traffic(Path(name), recipe)


if __name__ == "__main__":
    count_on_a_rank(sys.argv[1]) if sys.argv[1:] else main()
