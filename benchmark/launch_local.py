"""Runs the launcher's jobs on this machine, as many at a time as its GPUs or its cores can take."""

import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import filelock
import joblib
import psutil
from launch_lines import positive_integer
from launch_progress import Progress
from launch_records import NO_GPU, Job, make_folders, python

CPU = "cpu"  # any other device is a GPU, named as in CUDA_VISIBLE_DEVICES
WHOLE = Fraction(1)
JAX_MEMORY_FRACTION = 0.75  # of a GPU, for one process by default. The rest is for CUDA itself
RUN_BYTES = 10**9  # of RAM, for a run on a CPU
CRAFTAX_RUN_BYTES = 5 * 10**9
POLL_SECONDS = 0.1
SECONDS_TO_STOP = 10  # from SIGTERM to SIGKILL


@dataclass(frozen=True)
class Need:
    """A job takes this share of any one of these devices."""

    devices: list[str]
    share: Fraction


def find_gpus(probe: str) -> list[str]:
    """The GPUs that a library can use. If there are none, its reason stays on the screen."""
    answer = subprocess.run([*python(), "-c", probe], stdout=subprocess.PIPE, text=True)
    if answer.returncode:
        sys.exit(
            "Move to a GPU machine or a Slurm login node, and check nvidia-smi. JAX also needs its CUDA build: "
            "pip install '.[cuda]', or '.[cuda12]' for an older driver or GPU. To run on the CPU anyway, add --cpu."
        )
    count = int(answer.stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def cpu_share(job: Job, num_cores: int, free_bytes: int) -> Fraction:
    """A job takes a core for each run, but counts for half of the machine at most.

    So a second job is always there to fill the cores that the first leaves idle, as it compiles or trains its last run.
    No job is pinned to cores, since on a CPU a JAX run's numbers may depend on how many it sees.
    """
    if num_cores == 1 or job.code.imports("envpool"):  # one Atari run fills every core
        return WHOLE
    runs_at_once = min(job.line.num_runs, num_cores)
    jobs_to_fill_cores = math.ceil(num_cores / runs_at_once)
    of_cores = WHOLE / max(jobs_to_fill_cores, 2)
    run_bytes = CRAFTAX_RUN_BYTES if job.code.imports("craftax") else RUN_BYTES
    of_memory = Fraction(runs_at_once * run_bytes, free_bytes)
    return min(max(of_cores, of_memory), WHOLE)


def find_needs(jobs: list[Job], cpu: bool) -> dict[Job, Need]:
    gpu_share = WHOLE / positive_integer("JOBS_PER_GPU", os.environ.get("JOBS_PER_GPU") or "1")
    gpu_jobs = {job for job in jobs if job.can_use_gpu and not cpu}
    gpus = {probe: find_gpus(probe) for probe in {job.gpu_probe for job in gpu_jobs}}
    num_cores = joblib.cpu_count()
    free_bytes = psutil.virtual_memory().available
    needs = {}
    for job in jobs:
        devices = gpus[job.gpu_probe] if job in gpu_jobs else [CPU]
        share = gpu_share if job in gpu_jobs else cpu_share(job, num_cores, free_bytes)
        needs[job] = Need(devices=devices, share=WHOLE if job.line.is_timed else share)
    return needs


class Worker:
    """A job that has its share of a device. While another launcher runs the same job, this waits in its place."""

    def __init__(self, job: Job, device: str, share: Fraction) -> None:
        self.job = job
        self.device = device
        self.share = share
        self.lock = filelock.FileLock(job.exit_file.with_name(f"{job.line.identity}.lock"))
        self.process: subprocess.Popen[bytes] | None = None

    def environment(self) -> dict[str, str]:
        if self.device == CPU:
            return os.environ | NO_GPU
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": self.device}
        if not variables.keys() & {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}:
            variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{JAX_MEMORY_FRACTION * self.share:.3g}"
        return variables

    def claim(self) -> bool:
        try:
            self.lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):
            pass  # this file system has no locks
        return True

    def start(self) -> subprocess.Popen[bytes]:
        self.job.begin()
        with self.job.log.open("ab") as log:
            environment = self.environment()
            return subprocess.Popen(self.job.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def poll(self) -> int | None:
        """Start the job once it is free, and give its exit code once it has ended."""
        if self.process is None:
            if not self.claim():
                return None
            if self.job.is_finished():
                self.lock.release()
                return 0
            self.process = self.start()
        exit_code = self.process.poll()
        if exit_code is not None:
            self.job.exit_file.write_text(str(exit_code))
            self.lock.release()
        return exit_code


def free_device(need: Need, workers: list[Worker]) -> str | None:
    """The least busy device, if it has room."""
    used = {device: sum(worker.share for worker in workers if worker.device == device) for device in need.devices}
    device = min(used, key=used.__getitem__)
    return device if used[device] + need.share <= WHOLE else None


def stop_children() -> None:
    children = psutil.Process().children(recursive=True)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                stop(child)
        _, children = psutil.wait_procs(children, timeout=SECONDS_TO_STOP)


def run_here(progress: Progress, cpu: bool, max_running: int | None) -> None:
    needs = find_needs(progress.jobs("queued"), cpu)
    make_folders(progress.jobs("queued"))
    workers: list[Worker] = []
    try:
        while progress.jobs("queued", "running"):
            for job in progress.jobs("queued"):
                device = free_device(needs[job], workers)
                if device is not None and len(workers) != max_running:
                    workers.append(Worker(job=job, device=device, share=needs[job].share))
                    progress.states[job] = "running"
            progress.show()
            while not (ended := {worker: code for worker in workers if (code := worker.poll()) is not None}):
                time.sleep(POLL_SECONDS)
            for worker, exit_code in ended.items():
                workers.remove(worker)
                progress.end(worker.job, exit_code)
    finally:
        stop_children()
