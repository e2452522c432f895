"""Sees the launcher's jobs through Slurm: submits those that the queue lacks, and waits for all to leave it."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import filelock
from launch_progress import Progress
from launch_records import Job, make_folders
from launch_sbatch import read_records, request_of, submit

MAX_ARRAY_SIZE = 1000  # Slurm's default limit is 1,001
FIRST_POLL_SECONDS = 0.2
LAST_POLL_SECONDS = 30  # a site's Slurm serves everyone, so a long wait asks it seldom
POLL_GROWTH = 1.3
LOCK_SECONDS = 10
SQUEUE_FORMAT = "%K %T %o"
SQUEUE_ROW = re.compile(r"^(?P<index>\d+) (?P<state>\w+) (?P<script>.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Task:
    """A job in Slurm's queue."""

    job_name: str
    is_running: bool


def read_queue() -> dict[str, Task]:
    """The tasks that any launcher of this user has in the queue, by the identity of their lines."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # they filter
    command = ["squeue", "--all", "--array", "--noheader", f"--user={os.getuid()}", f"--format={SQUEUE_FORMAT}"]
    if os.environ.get("SBATCH_CLUSTERS"):
        command.append(f"--clusters={os.environ['SBATCH_CLUSTERS']}")
    answer = subprocess.run(command, env=variables, capture_output=True)
    if answer.returncode:
        raise ConnectionError(answer.stderr.decode(errors="replace").strip())
    records_of = cache(read_records)
    queue = {}
    for row in SQUEUE_ROW.finditer(os.fsdecode(answer.stdout)):
        if records := records_of(Path(row["script"])):
            record = records[int(row["index"])]
            is_running = row["state"] in ("RUNNING", "COMPLETING")
            queue[record.identity] = Task(job_name=record.name, is_running=is_running)
    return queue


class Sweep:
    def __init__(self, progress: Progress, cpu: bool, max_running: int | None) -> None:
        self.progress = progress
        self.max_running = max_running
        self.requests = {job: request_of(job, cpu) for job in progress.jobs("queued")}
        self.identities = {job: job.line.identity for job in self.requests}
        self.unsubmitted = set(self.requests)
        self.begun: set[Job] = set()
        self.array_size = MAX_ARRAY_SIZE
        self.said: set[str] = set()

    def say_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            self.progress.say(message)

    def update(self, queue: dict[str, Task]) -> None:
        for job in self.progress.jobs("queued", "running"):
            task = queue.get(self.identities[job])
            if task and task.job_name == job.name:
                self.unsubmitted.discard(job)
                self.progress.states[job] = "running" if task.is_running else "queued"
            elif job not in self.unsubmitted:
                self.progress.end(job, job.exit_code())
            elif task:  # after an edit of a comment, the two would write to one folder
                self.say_once("Some jobs are in the queue with earlier code. Each is submitted anew when it has ended.")
            elif job.is_finished():  # by another launcher
                self.progress.end(job, exit_code=0)

    def submit_array(self, queue: dict[str, Task]) -> bool:
        """Submit the next array, if there is one. Says whether to go on at once.

        Sites limit arrays and queues in many ways that a user cannot look up. So a refusal halves the size of the next
        array, and a success doubles it.
        """
        ready = [job for job in self.progress.jobs("queued") if job in self.unsubmitted]
        ready = [job for job in ready if self.identities[job] not in queue]
        if not ready:
            return False
        is_under_way = any(identity in queue for identity in self.identities.values())
        if is_under_way and self.max_running:  # Slurm throttles each array by itself
            self.say_once("With --max-running, each array waits for the last. Leave this running to submit the rest.")
            return False
        request = self.requests[ready[0]]
        jobs = [job for job in ready if self.requests[job] == request][: self.array_size]
        for job in set(jobs) - self.begun:
            job.begin()
            self.begun.add(job)
        refusal = submit(jobs, request, self.max_running)
        if refusal is None:
            self.unsubmitted -= set(jobs)
            self.array_size = min(2 * self.array_size, MAX_ARRAY_SIZE)
            return True
        self.array_size = max(len(jobs) // 2, 1)
        if len(jobs) > 1:
            return True
        if not is_under_way:
            sys.exit(f"Slurm refuses even one task, with {len(ready)} left to submit:\n{refusal}")
        self.say_once(f"{refusal}\nSlurm takes no more jobs for now. Leave this running, and it submits the rest.")
        return False

    def step(self) -> bool:
        queue = read_queue()
        self.update(queue)
        if not self.unsubmitted:
            self.say_once("All jobs are submitted. They go on if you interrupt this, and scancel stops them.")
        return self.submit_array(queue)


def run_on_slurm(progress: Progress, cpu: bool, max_running: int | None) -> None:
    sweep = Sweep(progress, cpu=cpu, max_running=max_running)
    if not sweep.unsubmitted:
        return
    for job in sweep.unsubmitted:
        if {"\\", "\n"} & set(str(job.logs_dir)):
            sys.exit(f"Slurm cannot use a path with a backslash or a line break: {job.logs_dir}. Change --output-dir.")
    read_queue()  # a Slurm that does not answer now is an error, and later only a delay
    make_folders(progress.jobs("queued"))
    # Keeps two launchers from both submitting a job. A soft lock, as flock may not reach across login nodes.
    lock = filelock.SoftFileLock(progress.jobs("queued")[0].logs_dir / "submitting.lock", timeout=LOCK_SECONDS)
    poll_seconds = FIRST_POLL_SECONDS
    while True:
        try:
            if sweep.unsubmitted:
                with lock:
                    if sweep.step():
                        continue
            else:
                sweep.step()
        except filelock.Timeout:
            sweep.say_once(f"Waiting for another launcher to submit. If there is none, delete {lock.lock_file}.")
        except ConnectionError as error:
            sweep.say_once(f"{error}\nTrying again.")
        if not progress.jobs("queued", "running"):
            return
        progress.show()
        time.sleep(poll_seconds)
        poll_seconds = min(POLL_GROWTH * poll_seconds, LAST_POLL_SECONDS)
