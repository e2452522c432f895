"""From run folders to figures, a Markdown page and a CSV of all scores.

    python benchmark/report.py runs

A method is a script with one value for each of its settings. Only a method's seeds are ever pooled.
"""

import csv
import json
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import tyro
from matplotlib.figure import Figure
from rliable import library, metrics
from tqdm import tqdm

# The scores that count as 0 and as 1. They are fixed, so that adding a method changes no other method's score.
SCALES: dict[str, dict[str, tuple[float, float]]] = {
    "MinAtar": {  # the paper's maxima, Appendix E.1
        "minatar-asterix": (0, 64.95),
        "minatar-breakout": (0, 251.15),
        "minatar-freeway": (0, 67.05),
        "minatar-space_invaders": (0, 880.91),
    },
    "Atari": {  # random and human play, as tabulated in DeepMind's dqn_zoo
        "Alien-v5": (227.8, 7127.7),
        "Amidar-v5": (5.8, 1719.5),
        "BattleZone-v5": (2360.0, 37187.5),
        "Frostbite-v5": (65.2, 4334.7),
        "Hero-v5": (1027.0, 30826.4),
        "MsPacman-v5": (307.3, 6951.6),
        "Qbert-v5": (163.9, 13455.0),
        "Surround-v5": (-10.0, 6.5),
        "WizardOfWor-v5": (563.5, 4756.5),
        "Zaxxon-v5": (32.5, 9173.3),
    },
    "Craftax": {"Craftax-Symbolic-v1": (0, 2.26)},  # so that a score is a percentage of 226, as in Table 1
    "Craftax-Classic": {"Craftax-Classic-Symbolic-v1": (0, 0.22)},
    "MiniGrid": {
        f"MiniGrid-{room}-v0": (0, 1)
        for room in ("Empty-16x16", "FourRooms", *(f"SimpleCrossingS{size}N1" for size in (9, 11, 13, 15)))
    },
}
CURVES = {
    "charts/episodic_return": "training return",
    "eval/return": "evaluation return",
    "losses/entropy": "policy entropy",
    "charts/advantage_std": "advantage spread",
    "eval/visitation_entropy": "visitation entropy",
}
NAMES = {"reppo": "RePPO", "ppo_q": "PPO-Q", "ppo_v": "PPO-V", "pqn": "PQN", "rnd": "RND", "sac": "SAC"}
NOT_SETTINGS = "env_id seed num_seeds output_dir checkpoint_every track wandb_project_name wandb_entity capture_video"
NOT_SETTINGS += " format device versions wandb_id"
STATISTICS = {"median": metrics.aggregate_median, "IQM": metrics.aggregate_iqm, "mean": metrics.aggregate_mean}
ABLATIONS = {"use_baseline": True, "replace_q": True}


@dataclass(frozen=True)
class Args:
    """Compare the finished runs below a folder."""

    runs: tyro.conf.Positional[Path]  # searched at any depth
    output_dir: Path | None = None  # None = RUNS/report
    resamples: int = 2000  # of each bootstrap interval


class Run(NamedTuple):
    folder: Path
    score: float
    capped: int
    episodes: int
    seconds: float  # this run's share of the training time
    device: str
    curves: dict[str, np.ndarray]  # (2, points): steps and values


@dataclass(eq=False)
class Method:
    settings: dict[str, Any]
    runs: dict[str, dict[int, Run]] = field(default_factory=dict)  # by game, then seed
    label: str = ""

    @property
    def wrapped(self) -> str:
        return textwrap.fill(self.label, 60)

    def all_runs(self) -> list[Run]:
        return [run for seeds in self.runs.values() for run in seeds.values()]


def suite_of(game: str) -> str:
    """A game with no published scale stands alone, with raw scores."""
    return next((suite for suite, games in SCALES.items() if game in games), game)


def scale(game: str) -> tuple[float, float]:
    return SCALES.get(suite_of(game), {}).get(game, (0, 1))


def normalise(game: str, score: Any) -> Any:
    low, high = scale(game)
    return (score - low) / (high - low)


def read_curves(path: Path, points: int = 120) -> dict[str, np.ndarray]:
    """Evenly spaced rows only: a Craftax run logs 60 MB."""
    lines = path.read_bytes().splitlines()
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for some in lines, [line for line in lines if b'"eval/return"' in line]:
        for i in np.linspace(0, len(some) - 1, min(points, len(some))).round().astype(int):
            row = json.loads(some[i])
            for name in CURVES.keys() & row.keys():
                found[name][row["global_step"]] = row[name]
    return {name: np.array(sorted(values.items()), float).T for name, values in found.items()}


def read_runs(root: Path, notes: list[str]) -> dict[str, list[Method]]:
    """Each suite's methods. What cannot be used is added to `notes`."""
    suites: dict[str, dict[str, Method]] = defaultdict(dict)
    folders = sorted({path.parent for name in ("config.json", "result.json") for path in root.rglob(name)})
    for folder in tqdm([x for x in folders if "wandb" not in x.relative_to(root).parts], "reading", leave=False):
        where = folder.relative_to(root)
        if not (folder / "result.json").exists():
            notes.append(f"Unfinished: {where}")
            continue
        try:
            config, result = (json.loads((folder / name).read_bytes()) for name in ("config.json", "result.json"))
            if config["format"] != 1 or not np.isfinite(float(result["eval_return"])):
                raise ValueError("an unknown format, or a score that is not finite")
            game, seed, seconds = str(config["env_id"]), int(config["seed"]), float(result["train_seconds"])
            settings = {name: x for name, x in config.items() if name not in NOT_SETTINGS.split()}
            settings |= {"algo": str(result["algo"])}
            counts = int(result["eval_capped"]), len(result["eval_returns"]), seconds / result.get("runs_together", 1)
            run = Run(where, float(result["eval_return"]), *counts, str(config.get("device")), {})
        except (OSError, ValueError, KeyError, TypeError) as error:
            notes.append(f"Unreadable: {where} ({type(error).__name__}: {error})")
            continue
        try:
            run.curves.update(read_curves(folder / "metrics.jsonl"))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            notes.append(f"Unreadable metrics, so a score but no curves: {where} ({type(error).__name__})")
        method = suites[suite_of(game)].setdefault(json.dumps(settings, sort_keys=True), Method(settings))
        if (first := method.runs.setdefault(game, {}).setdefault(seed, run)) is not run:
            notes.append(f"Left out, as it repeats the settings and seed of {first.folder}: {where}")
    return {suite: list(suites[suite].values()) for suite in sorted(suites)}


def name_methods(methods: list[Method]) -> list[str]:
    """Label and sort the methods by the flags in their folders' names. Returns the changed flags that all share."""

    def words(method: Method, names: Iterable[str]) -> list[str]:
        return [f"{name}={method.settings[name]}" for name in names if name not in ("algo", "m")]

    changed = {x: words(x, [k for k in x.settings if f"__{k}=" in x.all_runs()[0].folder.name]) for x in methods}
    shared = [word for word in changed[methods[0]] if all(word in others for others in changed.values())]
    alike = defaultdict(list)
    for method in methods:
        algo, m = method.settings["algo"], method.settings.get("m")
        own = ["+Ent" if word == "ent_coef=0.01" else word for word in changed[method] if word not in shared]
        method.label = " ".join([NAMES.get(algo, algo), *([f"m={m}"] if m is not None else []), *own])
        alike[method.label].append(method)
    for group in alike.values():  # forks, or edited defaults
        differing = sorted(
            {k for x in group for k in x.settings if any(x.settings[k] != y.settings.get(k) for y in group)}
        )
        for method in group:
            method.label = " ".join([method.label, *words(method, [k for k in differing if k in method.settings])])
    methods.sort(key=lambda x: (x.settings["algo"] != "reppo", x.settings["algo"], len(changed[x]), x.label))
    return shared


def score_matrices(methods: list[Method], notes: list[str]) -> tuple[list[str], dict[Method, np.ndarray]]:
    """The set of games that compares the most, and (seeds, games) scores of each method that has played them all."""
    choices = {tuple(sorted(x.runs.keys() & y.runs.keys())) for x in methods for y in methods}
    games = max(sorted(choices), key=lambda games: len(games) * sum(set(games) <= x.runs.keys() for x in methods))
    matrices = {}
    for method in methods:
        seeds = {seed for runs in method.runs.values() for seed in runs}
        for game, runs in sorted(method.runs.items()):
            if missing := sorted(seeds - runs.keys()):
                notes.append(f"Missing: {method.label} on {game}, seeds {missing}")
        if missing_games := [game for game in games if game not in method.runs]:
            notes.append(f"Missing, so not in the aggregates: {method.label} on {', '.join(missing_games)}")
            continue
        count = min(len(method.runs[game]) for game in games)
        scores = [[normalise(game, run.score) for _, run in sorted(method.runs[game].items())] for game in games]
        if any(len(column) > count for column in scores):
            notes.append(f"The aggregates of {method.label} use the first {count} seeds of each game")
        matrices[method] = np.array([column[:count] for column in scores]).T
    return list(games), matrices


def bootstrap(statistic: Callable, matrices: list[np.ndarray], resamples: int) -> np.ndarray:
    """Rows of estimates, and of the ends of their 95% stratified bootstrap intervals: NaN from one seed."""
    if min(map(len, matrices)) < 2:
        return np.array([statistic(*matrices)] * 3) * np.array([[1], [np.nan], [np.nan]])
    np.random.seed(0)  # rliable draws from the global generator, whatever its random_state
    point, interval = library.get_interval_estimates(
        {0: matrices if matrices[1:] else matrices[0]}, statistic, reps=resamples
    )
    return np.vstack([point[0], interval[0]])


def improvement(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The chance that a run of x beats a run of y on a random game: rliable's measure, in a far faster form."""
    return np.array([(np.sign(x[:, None] - y[None]).mean() + 1) / 2])


def style(i: int) -> dict[str, Any]:
    return {"color": f"C{i % 10}", "linestyle": ("-", "--", ":")[i // 10 % 3]}


def plot_intervals(title: str, panels: Iterable[str], rows: dict[Method, np.ndarray]) -> Figure:
    panels = list(panels)
    width = 3 * len(panels) + 1 + 0.075 * min(60, max(len(method.label) for method in rows))
    lines = max(method.wrapped.count("\n") + 1 for method in rows)
    figure = Figure((max(width, 7), 1.2 + (0.15 + 0.13 * lines) * len(rows)), layout="constrained")
    for i, axes in enumerate(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]):
        point, low, high = np.array([estimate[:, i] for estimate in rows.values()]).T
        colors = ["C1" if method.settings["algo"] == "reppo" else "C0" for method in rows]
        axes.barh(range(len(rows)), np.nan_to_num(high - low), 0.6, np.fmin(low, point), color=colors, alpha=0.6)
        axes.scatter(point, range(len(rows)), s=160, c="black", marker="|")
        axes.use_sticky_edges = False
        axes.set(xlabel=panels[i], ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(range(len(rows)), [method.wrapped for method in rows])
        axes.grid(axis="x", alpha=0.3)
    figure.suptitle(title)
    return figure


def plot_curves(metric: str, methods: list[Method]) -> Figure | None:
    """Mean ± standard error over seeds, with a panel for each game."""
    drawn = [(game, run) for x in methods for game in x.runs for run in x.runs[game].values() if metric in run.curves]
    games = sorted({game for game, run in drawn if run.curves[metric].shape[1] > 1})
    if not games:
        return None
    columns, lines = min(len(games), 5 if len(games) > 6 else 4 if len(games) < 5 else 3), {}
    rows = -(-len(games) // columns)
    figure = Figure((max(3.4 * columns, 8), 3 * rows + 0.3 + 0.22 * -(-len(methods) // 2)), layout="constrained")
    for panel, game in enumerate(games):
        axes = figure.add_subplot(rows, columns, panel + 1, title=game, xlabel="steps")
        axes.set_ylabel("" if panel % columns else CURVES[metric])
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
        for i, method in enumerate(methods):
            curves = [run.curves[metric] for run in method.runs.get(game, {}).values() if metric in run.curves]
            if curves:
                steps = np.unique(np.concatenate([x[0] for x in curves]))
                values = np.array([np.interp(steps, *x) for x in curves])
                mean = values.mean(0)
                (lines[method.wrapped],) = axes.plot(steps, mean, linewidth=1.2, **style(i))
                if len(values) > 1:
                    error = values.std(0, ddof=1) / np.sqrt(len(values))
                    axes.fill_between(steps, mean - error, mean + error, color=style(i)["color"], alpha=0.2, lw=0)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    return figure


def plot_profiles(matrices: dict[Method, np.ndarray], resamples: int) -> Figure:
    scores = np.concatenate([x.ravel() for x in matrices.values()])
    thresholds = np.linspace(min(0, scores.min()), scores.max() + 0.05 * abs(scores.max()), 100)
    figure = Figure((8, 4.3 + 0.22 * -(-len(matrices) // 2)), layout="constrained")
    axes = figure.add_subplot(xlabel="score τ", ylabel="share of runs above τ", title="Performance profiles")
    for i, (method, matrix) in enumerate(matrices.items()):
        share, low, high = bootstrap(lambda x: (x.reshape(-1, 1) > thresholds).mean(0), [matrix], resamples)
        axes.plot(thresholds, share, label=method.wrapped, **style(i))
        axes.fill_between(thresholds, low, high, color=style(i)["color"], alpha=0.12, lw=0)
    figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    return figure


def plot_effect_of_m(estimates: dict[Method, np.ndarray]) -> Figure:
    figure = Figure((10, 3.2), layout="constrained")
    ms, values = [method.settings["m"] for method in estimates], np.array(list(estimates.values()))
    for i, (axes, name) in enumerate(zip(figure.subplots(1, 3, sharey=True), STATISTICS, strict=True)):
        axes.plot(ms, values[:, 0, i], "-o")
        axes.vlines(ms, values[:, 1, i], values[:, 2, i])
        axes.set(xlabel="m", title=f"{name} score")
    return figure


def views(methods: list[Method]) -> dict[str, list[Method]]:
    """Sets of methods to draw together: the main comparison, each sweep over m, and the ablations."""
    families = defaultdict(list)
    for method in methods:
        if isinstance(method.settings.get("m"), float | int):
            families[json.dumps(method.settings | {"m": 0}, sort_keys=True)].append(method)
    sweeps = [sorted(x, key=lambda method: method.settings["m"]) for x in families.values() if len(x) > 2]
    ablated = [x for x in methods if any(x.settings.get(name) is False for name in ABLATIONS)]
    whole = [x for x in methods if any(x.settings == y.settings | ABLATIONS for y in ablated)]
    aside = ablated + [x for sweep in sweeps for x in sweep if x.settings["m"] not in (1.2, 1.4)]
    main = [x for x in methods if x not in aside] if len(methods) > 10 else methods
    found = {"main": main or methods} | {f"m_sweep_{i + 1}": sweep for i, sweep in enumerate(sweeps)}
    return found | ({"ablations": whole + ablated} if ablated else {})


def draw(methods: list[Method], matrices: dict, estimates: dict, resamples: int) -> dict[str, Figure | None]:
    title = "Final scores, with 95% intervals where there are several seeds"
    figures: dict[str, Figure | None] = {}
    for view, members in views(methods).items():
        if scored := {x: estimates[x] for x in members if x in estimates}:
            is_sweep = view.startswith("m_sweep")
            figures[f"{view}_scores"] = (
                plot_effect_of_m(scored) if is_sweep else plot_intervals(title, STATISTICS, scored)
            )
        figures |= {f"{view}_{name.replace(' ', '_')}": plot_curves(metric, members) for metric, name in CURVES.items()}
    if main := {x: matrices[x] for x in views(methods)["main"] if x in matrices}:
        figures["profiles"] = plot_profiles(main, resamples)
        first = min(main, key=lambda x: x.settings.get("m") != 1.2)
        if chances := {x: bootstrap(improvement, [main[first], main[x]], resamples) for x in main if x is not first}:
            figures["improvement"] = plot_intervals(f"Does {first.label} beat it?", ["probability"], chances)
    seconds = {x: np.percentile([run.seconds for run in x.all_runs()], [50, 0, 100])[:, None] for x in methods}
    return figures | {"training_time": plot_intervals("Training time", ["seconds a run: median and range"], seconds)}


def plain(text: Any) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*|<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split()))


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(plain, row))} |" for row in [header, ["---"] * len(header), *rows])


def describe_runs(game: str, runs: list[Run]) -> str:
    scores = np.array([run.score for run in runs])
    scores = normalise(game, scores) if suite_of(game).startswith("Craftax") else scores
    digits = 0 if abs(scores).max() >= 1000 else 2
    spread = f" ({scores.std(ddof=1):.{digits}f})" if len(runs) > 1 else ""
    return f"{scores.mean():.{digits}f}{spread}, n={len(runs)}"


def report_suite(suite: str, methods: list[Method], output: Path, resamples: int, notes: list[str]) -> list[str]:
    """Save the suite's figures, and return the paragraphs of its section."""
    shared = name_methods(methods)
    games, matrices = score_matrices(methods, notes)
    estimates = {
        method: bootstrap(lambda x: np.array([f(x) for f in STATISTICS.values()]), [matrix], resamples)
        for method, matrix in tqdm(matrices.items(), suite, leave=False)
    }
    constants = "; ".join("{} ({:g}, {:g})".format(game, *scale(game)) for game in games)
    devices = sorted({run.device for method in methods for run in method.all_runs()})
    about = f"Score = (return − a) / (b − a), with (a, b) = {constants}. Trained on {', '.join(devices)}."
    page = [f"## {plain(suite)}", plain(about + (f" All runs have {', '.join(shared)}." if shared else ""))]

    rows = []
    for method, estimate in estimates.items():
        cells = [f"{x:.3f}" + ("" if np.isnan(low) else f" ({low:.3f} to {high:.3f})") for x, low, high in estimate.T]
        rows.append([method.label, len(matrices[method]), *cells])
    page.append(table(["method", "seeds", *STATISTICS], rows))

    played, rows = sorted({game for method in methods for game in method.runs}), []
    for method in methods:
        cells = [describe_runs(x, list(method.runs[x].values())) if x in method.runs else "none" for x in played]
        capped, episodes = np.sum([(run.capped, run.episodes) for run in method.all_runs()], 0)
        rows.append([method.label, *cells, f"{capped} of {episodes}"])
    unit = "Percentage of the maximum return" if suite.startswith("Craftax") else "Evaluation return"
    page += [f"{unit}: mean (standard deviation) over n seeds.", table(["method", *played, "capped episodes"], rows)]

    for name, figure in draw(methods, matrices, estimates, resamples).items():
        if figure:
            file = re.sub(r"[^\w-]", "_", f"{suite}_{name}") + ".png"
            figure.savefig(output / file, dpi=90)
            page += [f"**{name.replace('_', ' ')}**", f"![{name}]({file})"]
    return page


def write_scores(path: Path, suites: dict[str, list[Method]]) -> None:
    def text(x: Any) -> Any:  # a spreadsheet would run these as formulas
        return f"'{x}" if isinstance(x, str) and x.startswith(("=", "+", "-", "@")) else x

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow("method env_id seed eval_return score eval_capped train_seconds folder".split())
        for method in (method for methods in suites.values() for method in methods):
            for game, runs in sorted(method.runs.items()):
                for seed, run in sorted(runs.items()):
                    numbers = seed, run.score, normalise(game, run.score), run.capped, round(run.seconds, 1)
                    writer.writerow(map(text, [method.label, game, *numbers, str(run.folder)]))


def main(args: Args) -> None:
    if args.resamples < 100:
        sys.exit("--resamples must be at least 100")
    notes: list[str] = []
    suites, output = read_runs(args.runs, notes), args.output_dir or args.runs / "report"
    if not suites:
        sys.exit("\n".join([*notes, f"There is no finished run below {args.runs}"]))
    page = []
    try:
        output.mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context({"text.parse_math": False}):
            for suite, methods in suites.items():
                page += report_suite(suite, methods, output, args.resamples, notes)
        write_scores(output / "scores.csv", suites)
        gaps = ["## Left out or missing", "\n".join(f"- {plain(note)}" for note in notes)] if notes else []
        (output / "report.md").write_text("\n\n".join(["# Results", *gaps, *page]) + "\n", encoding="utf-8")
    except OSError as error:
        sys.exit(f"--output-dir cannot be written to: {error}")
    print("\n".join([*notes, f"Wrote {output / 'report.md'}, its figures and scores.csv"]))


if __name__ == "__main__":
    main(tyro.cli(Args))
