"""Tells the user how the launcher's jobs stand: one line of counts, and each failure as it happens."""

import os
import sys
from collections import Counter
from typing import Literal, get_args

from launch_records import Job

State = Literal["queued", "running", "finished", "failed"]


def describe(exit_code: int | None) -> str:
    if exit_code is None:
        return "cancelled or killed"
    return f"killed by signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"


class Progress:
    def __init__(self, jobs: list[Job]) -> None:
        self.states: dict[Job, State] = {job: "finished" if job.is_finished() else "queued" for job in jobs}
        self.shown = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.erase()

    def jobs(self, *states: State) -> list[Job]:
        return [job for job, state in self.states.items() if state in states]

    def show(self) -> None:
        """A terminal gets one line that is rewritten, and a file gets a line for each change."""
        counts = Counter(self.states.values())
        line = ", ".join(f"{counts[state]} {state}" for state in get_args(State))
        if line != self.shown:
            self.erase()
            print(line, end="" if sys.stdout.isatty() else "\n", flush=True)
            self.shown = line

    def erase(self) -> None:
        if sys.stdout.isatty():
            print("\r" + " " * len(self.shown), end="\r", flush=True)
            self.shown = ""

    def say(self, message: str) -> None:
        self.erase()
        print(message, file=sys.stderr)

    def end(self, job: Job, exit_code: int | None) -> None:
        self.states[job] = "finished" if exit_code == 0 else "failed"
        if exit_code != 0:
            self.say(f"FAILED ({describe(exit_code)}): {job.line}\n  log: {job.log}\n  {job.last_words()}")

    def conclude(self) -> bool:
        """Print the last line, and say whether all went well."""
        num_finished = len(self.jobs("finished"))
        folder = os.path.commonpath([job.line.output_dir for job in self.states])
        print(f"{num_finished} of {len(self.states)} jobs are finished, in {folder}")
        return num_finished == len(self.states)
