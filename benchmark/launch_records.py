"""A job, and what the launcher keeps of it below OUTPUT_DIR/logs: its code, its log and its exit code."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launch_code import Code, modules_named_in, read_code
from launch_lines import Line, short_hash

MAX_LABEL_LENGTH = 120  # leaves room for a hash within the 143 bytes that the strictest file systems allow a name
RUN_FOLDER = re.compile(r"[/ ]([\w.=-]+__seed\d+__[\w+-]+)$", re.MULTILINE)  # at the end of a line of a log
TERMINAL_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")  # of colours and progress bars

# Each prints the number of GPUs, or fails with its library's reason for finding none.
GPU_PROBE = """
import os, sys
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
try:
    {count_gpus}
except Exception as reason:
    sys.exit(f"{{sys.executable}} can use no GPU: {{' '.join(str(reason).split())}}")
"""
JAX_PROBE = GPU_PROBE.format(count_gpus="import jax; print(jax.device_count('gpu'))")
TORCH_PROBE = GPU_PROBE.format(count_gpus="import torch; torch.cuda.init(); print(torch.cuda.device_count())")
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def python() -> list[str]:
    """By its full path, as a node may have another PATH. Unbuffered, so that a log's last line is the latest."""
    return [os.path.abspath(shutil.which(os.environ["PYTHON"]) or os.environ["PYTHON"]), "-u"]


@dataclass(frozen=True, eq=False)
class Job:
    line: Line
    code: Code

    @cached_property
    def name(self) -> str:
        """Words for people, then a hash of the line and the code. So an edit starts a new record."""
        label = re.sub(r"[^A-Za-z0-9.]+", "_", str(self.line))[:MAX_LABEL_LENGTH]
        return f"{label}_{short_hash([self.line.identity, self.code.version])}"

    @cached_property
    def logs_dir(self) -> Path:
        return self.line.output_dir / "logs"

    @property
    def log(self) -> Path:
        return self.logs_dir / f"{self.name}.log"

    @property
    def exit_file(self) -> Path:
        return self.logs_dir / "state" / f"{self.name}.exit"

    @property
    def snapshot(self) -> Path:
        return self.logs_dir / "code" / self.code.version

    @property
    def command(self) -> list[str]:
        return [*python(), str(self.snapshot / self.line.script.name), *self.line.arguments]

    @property
    def can_use_gpu(self) -> bool:
        return read_code(self.line.script).can_use_gpu  # the script decides, whatever its environment imports

    @property
    def gpu_probe(self) -> str:
        return JAX_PROBE if read_code(self.line.script).imports("jax") else TORCH_PROBE

    def begin(self) -> None:
        """Forget the last attempt's exit code, and start a new part of the log."""
        self.exit_file.write_text("")  # emptied and not deleted, as NFS can go on saying that a file is missing
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"\n$ {shlex.join(self.command)}\n"))

    def exit_code(self) -> int | None:
        try:
            return int(self.exit_file.read_text())
        except (FileNotFoundError, ValueError):
            return None

    def read_log(self) -> str:
        text = self.log.read_text(encoding="utf-8", errors="replace") if self.log.exists() else ""
        return TERMINAL_CODE.sub("", text)

    def last_words(self) -> str:
        """The log's last line. Where that closes the box around a bad flag, the box's first line says more."""
        text = self.read_log().rstrip()
        if text.endswith("╯") and (box := re.findall(r"╭.*\n│(.*)│", text)):
            return box[-1].strip()
        return text.rpartition("\n")[2].strip()

    def is_finished(self) -> bool:
        """Whether starting the job would surely do nothing: this code succeeded, and the runs are still there.

        This only saves time, and a place in the queue. In any doubt the job starts, and its script decides.
        """
        if self.exit_code() != 0 or self.line.value("load"):  # the loaded weights may have changed
            return False
        runs = RUN_FOLDER.findall(self.read_log())
        return bool(runs) and all((self.logs_dir.parent / run / "result.json").exists() for run in runs)


def make_jobs(lines: list[Line]) -> list[Job]:
    jobs = []
    for line in lines:
        modules = modules_named_in({value for flag in line.flags for value in flag.values})
        jobs.append(Job(line=line, code=read_code(line.script, frozenset(modules))))
    return jobs


def make_folders(jobs: list[Job]) -> None:
    for job in {job.snapshot: job for job in jobs}.values():
        job.exit_file.parent.mkdir(parents=True, exist_ok=True)
        job.code.save(job.snapshot)
