"""Groups tasks into the suites that are reported together, and applies the flags that choose methods."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from reporting.labels import make_labels
from reporting.methods import Method, group_methods
from reporting.paper import RAW, SCALES, Scale
from reporting.runs import Run, Task

OWN_SUITE = "Aggregate"  # of the tasks that --aggregate names


@dataclass(frozen=True)
class Suite:
    name: str
    scales: dict[str, Scale]  # of each task
    methods: list[Method]
    shared_settings: list[str]
    is_chosen: bool = False  # whether --methods chose the methods

    @property
    def is_raw(self) -> bool:
        return set(self.scales.values()) == {RAW}

    def normalise(self, task: str, returns: np.ndarray | float) -> np.ndarray:
        scale = self.scales[task]
        return (np.asarray(returns) - scale.low) / (scale.high - scale.low)


def name_tasks(runs: list[Run]) -> dict[Task, str]:
    """An environment's code is named only where there are several versions of it."""
    tasks = {run.setup.task for run in runs}
    versions = Counter(task.name(with_code=False) for task in tasks)
    return {task: task.name(with_code=versions[task.name(with_code=False)] > 1) for task in tasks}


def place_task(task: Task, name: str, own_scales: dict[str, Scale]) -> tuple[str, Scale]:
    """The task's suite and scale. A task with no scale stands alone, in raw returns."""
    if scale := own_scales.get(name) or own_scales.get(task.env_id):
        return OWN_SUITE, scale
    for suite, scales in SCALES.items():
        if name in scales:
            return suite, scales[name]
    return name, RAW


def refuse(flag: str, given: str, known: list[str]) -> None:
    sys.exit("\n  ".join([f"{flag} {given!r} matches none of these:", *dict.fromkeys(known)]))


def group_suites(runs: list[Run], own_scales: dict[str, Scale], notes: list[str]) -> list[Suite]:
    tasks = name_tasks(runs)
    for given in own_scales:
        if not any(given in (name, task.env_id) for task, name in tasks.items()):
            refuse("--aggregate", given, sorted(tasks.values()))

    members = defaultdict(list)
    scales: dict[str, dict[str, Scale]] = defaultdict(dict)
    for run in runs:
        task = run.setup.task
        name, scale = place_task(task, tasks[task], own_scales)
        members[name].append(run)
        scales[name][tasks[task]] = scale

    suites = []
    for name in [*(name for name in SCALES if name in members), *sorted(members.keys() - SCALES.keys())]:
        labels = make_labels([run.setup.training for run in members[name]])
        suite = Suite(
            name=name,
            scales=dict(sorted(scales[name].items())),
            methods=group_methods(members[name], labels.by_key, tasks, notes),
            shared_settings=labels.shared,
        )
        suites.append(suite)
    return suites


def same_words(one: str, other: str) -> bool:
    return sorted(one.split()) == sorted(other.split())


def answers_to(method: Method, given: str) -> bool:
    """A label also stands for the later evaluations of that method's policies."""
    return any(same_words(given, known) for known in (method.training_label, method.label, method.training_name))


def choose_methods(suites: list[Suite], choices: tuple[str, ...]) -> list[Suite]:
    """The suites with only these methods, in this order. A choice is "LABEL" or "LABEL as NEW NAME"."""
    everyone = [method for suite in suites for method in suite.methods]
    chosen: dict[Method, str | None] = {}
    for choice in choices:
        label = choice
        new_name = ""
        if " as " in choice and not any(answers_to(method, choice) for method in everyone):
            label, _, new_name = choice.rpartition(" as ")
        matches = [method for method in everyone if answers_to(method, label)]
        if not matches:
            refuse("--methods", label, [method.label for method in everyone])
        chosen |= dict.fromkeys(matches, new_name.strip() or None)

    narrowed = []
    for suite in suites:
        methods = [replace(method, new_name=name) for method, name in chosen.items() if method in suite.methods]
        for (name, _), count in Counter((method.name, method.eval_policy) for method in methods).items():
            if count > 1:
                sys.exit(f"--methods gives the name {name!r} to {count} methods of {suite.name}")
        if methods:
            narrowed.append(replace(suite, methods=methods, is_chosen=True))
    return narrowed


def check_reference(suites: list[Suite], reference: str) -> None:
    everyone = [method for suite in suites for method in suite.methods]
    if not any(answers_to(method, reference) for method in everyone):
        refuse("--reference", reference, [method.training_name for method in everyone])


def assign_styles(suites: list[Suite]) -> None:
    """One colour for each name, in every figure of every suite."""
    styles: dict[str, int] = {}
    for suite in suites:
        for method in suite.methods:
            method.style = styles.setdefault(method.name, len(styles))
