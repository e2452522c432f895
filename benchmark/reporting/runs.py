"""What a run is, whether it comes from a folder or from an export."""

import hashlib
import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

Value: TypeAlias = "None | bool | int | float | str | list[Value] | dict[str, Value]"  # anything in a JSON file
Flags: TypeAlias = dict[str, Value]

METRICS = {  # those that get curves
    "charts/episodic_return": "training return",
    "eval/return": "evaluation return",
    "losses/entropy": "policy entropy",
    "charts/advantage_std": "advantage spread",
    "eval/visitation_entropy": "visitation entropy",
}


class Status(StrEnum):
    FINISHED = "finished"
    DIVERGED = "diverged"
    UNFINISHED = "unfinished"
    UNREADABLE = "unreadable"


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def from_points(cls, points: dict[int, float]) -> "Curve":
        steps = sorted(points)
        return cls(steps=np.array(steps), values=np.array([points[step] for step in steps]))


@dataclass(frozen=True)
class Task:
    env_id: str
    env_kwargs: str
    env_code: str  # the hash of a user's own environment, or ""

    def name(self, with_code: bool) -> str:
        words = [self.env_id]
        if self.env_kwargs != "{}":
            words.append(self.env_kwargs)
        if with_code and self.env_code:
            words.append(f"code={self.env_code}")
        return " ".join(words)


@dataclass(frozen=True)
class Training:
    """How a policy was trained, apart from its task and its seed."""

    script: str
    based_on: str  # the released script that `script` is, or is a copy of
    code: str
    flags: Flags
    parent: "Training | None"  # what trained the weights that it started from
    parent_task: str | None  # None if the parent had the same task

    @cached_property
    def key(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


@dataclass(frozen=True)
class Setup:
    """All that the seeds of one method on one task have in common."""

    task: Task
    training: Training
    evaluation: Flags | None  # for a run that only evaluates a stored policy: what it changes
    is_timing: bool

    @property
    def eval_policy(self) -> str:
        return str((self.training.flags | (self.evaluation or {}))["eval_policy"])

    @cached_property
    def key(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    folder: str  # relative to the input in which it was found
    setup: Setup
    seed: int
    training_seeds: tuple[int, ...]  # the seed that trained the policy, then those of its ancestors
    status: Status
    problem: str  # for the top of the page, or ""
    device: str
    curves: dict[str, Curve]
    eval_return: float = np.nan
    eval_episodes: int = 0
    eval_capped: int = 0
    train_seconds: float = np.nan
    runs_together: int = 1

    @property
    def slot(self) -> tuple[str, int, tuple[int, ...], str]:
        """Two runs with one slot repeat each other. A timing on another device is no repeat."""
        return self.setup.key, self.seed, self.training_seeds, self.device if self.setup.is_timing else ""

    @property
    def has_ended(self) -> bool:
        return self.status in (Status.FINISHED, Status.DIVERGED)


def evenly_spaced(length: int, most: int) -> list[int]:
    """At most so many indices of a sequence, with its first and its last."""
    return np.linspace(0, length - 1, min(most, length)).round().astype(int).tolist()


def make_id(text: str) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return "x" + hashlib.sha256(text.encode()).hexdigest()[:12]


def preference(run: Run) -> tuple[int, int, str]:
    """Sorts a finished run with full curves first, whatever the order of the inputs."""
    points = sum(len(curve.steps) for curve in run.curves.values())
    return list(Status).index(run.status), -points, run.id


def merge(runs: list[Run]) -> list[Run]:
    """Each run once, by preference. An unfinished run gives way to one that has since ended."""
    ended = {run.slot for run in runs if run.has_ended}
    merged: dict[str, Run] = {}
    for run in sorted(runs, key=preference):
        if run.has_ended or run.slot not in ended:
            merged.setdefault(run.id, run)
    return list(merged.values())
