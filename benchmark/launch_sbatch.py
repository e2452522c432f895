"""Submits some of the launcher's jobs as one Slurm array: what its tasks ask for, and the script that they run."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from launch_lines import positive_integer
from launch_records import NO_GPU, Job, python

DEFAULT_CORES = 4
WARNING_SECONDS = 60  # before the time limit. Slurm looks at the clock only twice a minute
MAX_REQUEUES = 20  # ends a task that is stuck, or that never reaches a checkpoint within its time limit
GPU_COUNT_VARIABLES = {"SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK"}
BATCH_SCRIPT_NAME = "reppo_array.sh"
TASKS_NAME = "tasks.json"

# The #SBATCH lines give way to the user's SBATCH_* variables, as flags of sbatch would not.
BATCH_SCRIPT = """\
#!/usr/bin/env bash
#SBATCH {defaults}
case $SLURM_ARRAY_TASK_ID in
{cases}
esac
cd {working_dir} || exit
export LOKY_MAX_CPU_COUNT=$SLURM_CPUS_ON_NODE

requeue() {{
  echo "The time limit is near, after ${{SLURM_RESTART_COUNT:-0}} of at most {max_requeues} requeues."
  if ((${{SLURM_RESTART_COUNT:-0}} < {max_requeues})); then
    scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"  # SLURM_JOB_ID can mean the whole array
  fi
}}
trap requeue USR1

: > "$exit_file"
(
  {prepare} && "${{command[@]}}"
  echo $? > "$exit_file"
) &  # in the background, as bash handles no signal while a command runs
until wait; do :; done  # a signal ends `wait` early
exit_code=$(< "$exit_file")
exit "${{exit_code:-1}}"  # there is none if Slurm has killed the job
"""


@dataclass(frozen=True)
class Request:
    """What a task asks for. The tasks of an array all ask for the same."""

    gpu_probe: str | None  # None for a task with no GPU
    cores: int


@dataclass(frozen=True)
class TaskRecord:
    """Lets any launcher tell which job a task in the queue is."""

    identity: str
    name: str


def request_of(job: Job, cpu: bool) -> Request:
    cores = DEFAULT_CORES if job.can_use_gpu else min(job.line.num_runs, DEFAULT_CORES)
    return Request(
        gpu_probe=job.gpu_probe if job.can_use_gpu and not cpu else None,
        cores=positive_integer("SBATCH_CPUS_PER_TASK", os.environ.get("SBATCH_CPUS_PER_TASK") or str(cores)),
    )


def sbatch_environment(request: Request) -> dict[str, str]:
    """The user's variables, but for empty ones, and for those that would give a GPU to a task that needs none."""
    variables = {name: value for name, value in os.environ.items() if value or not name.startswith("SBATCH_")}
    if request.gpu_probe:
        return variables
    variables = {name: value for name, value in variables.items() if not (name.startswith("SBATCH_") and "GPU" in name)}
    resources = variables.pop("SBATCH_GRES", "").split(",")
    if others := ",".join(resource for resource in resources if not resource.startswith("gpu")):
        variables["SBATCH_GRES"] = others
    return variables


def default_options(request: Request) -> list[str]:
    variables = sbatch_environment(request).keys()
    options = ["--job-name=reppo", "--time=12:00:00", "--ntasks=1"]
    if "SBATCH_CPUS_PER_GPU" not in variables:
        options.append(f"--cpus-per-task={request.cores}")
    if not variables & {"SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}:
        options.append("--mem=16G")
    if request.gpu_probe and not variables & GPU_COUNT_VARIABLES:
        options.append("--gres=gpu:1")
    return options


def batch_script(jobs: list[Job], request: Request) -> str:
    cases = [
        f"  {index}) exit_file={shlex.quote(str(job.exit_file))} command=({shlex.join(job.command)}) ;;"
        for index, job in enumerate(jobs)
    ]
    if request.gpu_probe:  # a script that finds no GPU would train on the CPU for days
        prepare = shlex.join([*python(), "-c", request.gpu_probe]) + " > /dev/null"
    else:
        prepare = shlex.join(["export", *(f"{name}={value}" for name, value in NO_GPU.items())])
    return BATCH_SCRIPT.format(
        defaults=" ".join(default_options(request)),
        cases="\n".join(cases),
        working_dir=shlex.quote(os.getcwd()),
        max_requeues=MAX_REQUEUES,
        prepare=prepare,
    )


def write_array(jobs: list[Job], request: Request) -> Path:
    """Make a new folder with the batch script, the tasks' records, and a link from each task's output to its log."""
    arrays_dir = jobs[0].logs_dir / "slurm"
    arrays_dir.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=arrays_dir))
    (folder / BATCH_SCRIPT_NAME).write_bytes(os.fsencode(batch_script(jobs, request)))
    records = [TaskRecord(identity=job.line.identity, name=job.name) for job in jobs]
    (folder / TASKS_NAME).write_text(json.dumps([vars(record) for record in records]))
    for index, job in enumerate(jobs):
        (folder / f"{index}.log").symlink_to(job.log)
    return folder


def read_records(script: Path) -> list[TaskRecord]:
    """The tasks of the array that runs this batch script. There are none if the array is not a launcher's."""
    if script.name != BATCH_SCRIPT_NAME or not script.with_name(TASKS_NAME).exists():
        return []
    return [TaskRecord(**fields) for fields in json.loads(script.with_name(TASKS_NAME).read_text())]


def submit(jobs: list[Job], request: Request, max_running: int | None) -> str | None:
    """Submit an array. Gives sbatch's message if it refuses."""
    folder = write_array(jobs, request)
    throttle = f"%{max_running}" if max_running else ""
    options = [
        f"--array=0-{len(jobs) - 1}{throttle}",
        f"--output={str(folder).replace('%', '%%')}/%a.log",
        "--open-mode=append",
        "--requeue",
        f"--signal=B:USR1@{WARNING_SECONDS}",
    ]
    command = ["sbatch", *options, str(folder / BATCH_SCRIPT_NAME)]
    answer = subprocess.run(command, env=sbatch_environment(request), capture_output=True, text=True, errors="replace")
    if answer.returncode == 0:
        return None
    if "timed out" not in answer.stderr:  # then Slurm may have taken the array after all
        shutil.rmtree(folder)
    return answer.stderr.strip() or f"sbatch gave exit code {answer.returncode}"
