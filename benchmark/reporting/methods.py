"""Groups runs into methods, in which each trained policy counts once."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from reporting.labels import ALGORITHMS, changed_flags, evaluation_suffix, own_name, spell_all
from reporting.runs import Flags, Run, Status, Task, Training, preference


@dataclass(eq=False)
class Method:
    training: Training
    evaluation: Flags | None
    eval_policy: str
    training_label: str  # what --methods chooses it by
    new_name: str | None = None
    style: int = 0  # which colour it has in the figures
    all_runs: list[tuple[str, Run]] = field(default_factory=list)  # with their tasks, and repeats included
    runs: dict[str, list[Run]] = field(default_factory=dict)  # by task: one for each seed, failed ones included
    timing_runs: dict[str, list[Run]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.training_label + evaluation_suffix(self.evaluation, say_policy=True)

    @property
    def training_name(self) -> str:
        return self.new_name or self.training_label

    @property
    def name(self) -> str:
        """For tables and figures, each of which has one --eval-policy."""
        return self.training_name + evaluation_suffix(self.evaluation, say_policy=False)

    @property
    def m(self) -> float | None:
        m = self.training.flags.get("m")
        return m if isinstance(m, int | float) else None

    def finished(self, task: str) -> list[Run]:
        return [run for run in self.runs.get(task, []) if run.status == Status.FINISHED]

    def returns(self, task: str) -> np.ndarray:
        return np.array([run.eval_return for run in self.finished(task)])

    def ranked_returns(self, task: str) -> np.ndarray:
        """For statistics that only compare runs: a diverged run is below all others."""
        ended = [run for run in self.runs.get(task, []) if run.has_ended]
        return np.array([-np.inf if run.status == Status.DIVERGED else run.eval_return for run in ended])

    def failures(self, tasks: Iterable[str]) -> str:
        """Such as "3 of 5 diverged", or "" if every run finished."""
        counts = Counter(run.status for task in tasks for run in self.runs.get(task, []))
        failed = [status for status in Status if status != Status.FINISHED and counts[status]]
        return ", ".join(f"{counts[status]} of {counts.total()} {status}" for status in failed)


def default_order(method: Method) -> tuple[int, str, int, list[str], float, str]:
    """The paper's algorithms come first, and within each the plainest settings, by rising m."""
    algo = str(method.training.flags.get("algo"))
    is_listed = algo in ALGORITHMS and not own_name(method.training)
    rank = list(ALGORITHMS).index(algo) if is_listed else len(ALGORITHMS)
    changes = spell_all(changed_flags(method.training))
    return rank, own_name(method.training) or algo, len(changes), changes, method.m or 0, method.label


def drop_repeats(runs: list[Run], notes: list[str]) -> list[Run]:
    kept: dict[tuple, Run] = {}
    for run in sorted(runs, key=preference):
        first = kept.setdefault(run.slot, run)
        if first is not run:
            notes.append(f"Left out, as {first.id} has the same settings and seed: {run.id} in {run.folder}")
    return list(kept.values())


def one_run_per_policy(runs: list[Run]) -> list[Run]:
    """Several evaluations of one policy are more episodes of it, and not more seeds."""
    by_policy = defaultdict(list)
    for run in sorted(runs, key=preference):
        by_policy[run.training_seeds].append(run)
    pooled = []
    for _, (first, *others) in sorted(by_policy.items()):
        alike = [first, *(run for run in others if run.status == first.status)]
        pooled.append(
            replace(
                first,
                eval_return=sum(run.eval_return for run in alike) / len(alike),
                eval_episodes=sum(run.eval_episodes for run in alike),
                eval_capped=sum(run.eval_capped for run in alike),
            )
        )
    return pooled


def count_seeds(method: Method, trained: Method | None, notes: list[str]) -> None:
    """Fill in the method's runs. Evaluations inherit the failures of `trained`, which left nothing to evaluate."""
    by_task = defaultdict(list)
    for task, run in method.all_runs:
        by_task[task].append(run)
    for task, runs in sorted(by_task.items()):
        runs = drop_repeats(runs, notes)
        method.timing_runs[task] = [run for run in runs if run.setup.is_timing]
        if scored := [run for run in runs if not run.setup.is_timing]:
            inherited = [run for run in trained.runs.get(task, []) if run.status != Status.FINISHED] if trained else []
            method.runs[task] = one_run_per_policy(scored + inherited)


def note_gaps(method: Method, notes: list[str]) -> None:
    all_seeds = {run.training_seeds[0] for runs in method.runs.values() for run in runs}
    for task, runs in method.runs.items():
        if missing := sorted(all_seeds - {run.training_seeds[0] for run in runs}):
            notes.append(f"Missing: {method.label} on {task}, seeds {missing}")
        if method.training.parent and len({run.training_seeds[1:] for run in runs}) < len(runs):
            notes.append(f"Some seeds share a parent, so the intervals are too narrow: {method.label} on {task}")


def group_methods(runs: list[Run], labels: dict[str, str], tasks: dict[Task, str], notes: list[str]) -> list[Method]:
    methods: dict[tuple[str, str], Method] = {}
    for run in sorted(runs, key=lambda run: (tasks[run.setup.task], run.training_seeds, run.seed, run.id)):
        setup = run.setup
        key = setup.training.key, json.dumps(setup.evaluation, sort_keys=True)
        if key not in methods:
            methods[key] = Method(
                training=setup.training,
                evaluation=setup.evaluation,
                eval_policy=setup.eval_policy,
                training_label=labels[setup.training.key],
            )
        methods[key].all_runs.append((tasks[setup.task], run))

    ordered = sorted(methods.values(), key=default_order)  # a method comes before its evaluations
    trained = {method.training.key: method for method in ordered if method.evaluation is None}
    for method in ordered:
        on_own_task = method.evaluation is not None and "trained_on" not in method.evaluation
        count_seeds(method, trained.get(method.training.key) if on_own_task else None, notes)
        note_gaps(method, notes)
    return ordered
