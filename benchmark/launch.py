"""Runs a list of jobs, read from standard input as one "script.py flags" a line.

  benchmark/minatar.sh [--dry-run] [--cpu] [--games A,B] [--max-running N] [flags for every job]
  benchmark/launch.sh [the same] < my_jobs.txt

  --dry-run        print the commands, one a line
  --cpu            run without a GPU
  --games A,B      keep the jobs whose --env-id contains A or B; --env-id does the same
  --max-running N  run at most N jobs at a time

Any other flag goes to every job, in place of the list's own value. Where sbatch exists the jobs become Slurm arrays;
otherwise, or inside an allocation, they run here. Either way this waits, and names the jobs that fail. Logs are in
OUTPUT_DIR/logs. The same command again does only what is unfinished. docs/clusters.md has the rest.

Variables: PYTHON, JOBS_PER_GPU, and Slurm's own, such as SBATCH_PARTITION, SBATCH_ACCOUNT, SBATCH_GRES,
SBATCH_CPUS_PER_TASK, SBATCH_MEM_PER_NODE and SBATCH_TIMELIMIT.
"""

import os
import shlex
import shutil
import signal
import sys
from dataclasses import dataclass, field
from types import FrameType

from launch_lines import Flag, choose_games, group_flags, positive_integer, read_lines
from launch_local import run_here
from launch_progress import Progress
from launch_records import make_jobs
from launch_slurm import run_on_slurm


@dataclass
class Options:
    dry_run: bool = False
    cpu: bool = False
    games: list[str] = field(default_factory=list)
    max_running: int | None = None
    passed_on: list[Flag] = field(default_factory=list)


def parse_options(words: list[str]) -> Options:
    if "-h" in words or "--help" in words:
        print(__doc__, end="")
        sys.exit()
    options = Options()
    for flag in group_flags(words):
        match flag.name, flag.values:
            case "dry-run", []:
                options.dry_run = True
            case "cpu", []:
                options.cpu = True
            case "games" | "env-id", _:
                options.games += flag.value.split(",")
            case "max-running", _:
                options.max_running = positive_integer("--max-running", flag.value)
            case "" | "dry-run" | "cpu", _:
                sys.exit(f"Expected a flag before {flag.values[0]}. See --help.")
            case _:
                options.passed_on.append(flag)
    return options


def main(options: Options) -> None:
    lines = read_lines(b"" if sys.stdin.isatty() else sys.stdin.buffer.read())
    if options.games:
        lines = choose_games(lines, options.games)
    lines = [line.with_flags(options.passed_on) for line in lines]
    lines = list({line.identity: line for line in lines}.values())  # a flag that is passed on can make lines equal
    if options.dry_run:
        for line in lines:
            print(shlex.join([os.environ["PYTHON"], str(line.script), *line.arguments]), flush=True)
        return

    jobs = make_jobs(lines)
    is_login_node = shutil.which("sbatch") and not os.environ.get("SLURM_JOB_ID")
    run = run_on_slurm if is_login_node else run_here
    with Progress(jobs) as progress:
        run(progress, cpu=options.cpu, max_running=options.max_running)
    sys.exit(0 if progress.conclude() else 1)


def exit_on_signal(number: int, frame: FrameType | None) -> None:
    """Leave by an exception, so that local jobs are stopped on the way out, and with the shell's code for a signal."""
    sys.exit(128 + number)


if __name__ == "__main__":
    os.environ.setdefault("PYTHON", sys.executable)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, exit_on_signal)
    try:
        main(parse_options(sys.argv[1:]))
    except BrokenPipeError:  # as in --dry-run | head
        os._exit(1)
    except OSError as error:
        sys.exit(f"The launcher cannot go on: {error}")
