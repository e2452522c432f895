"""Made-up run folders for the report's tests, and readers of what the report writes."""

import csv
import json
import re
import uuid

import report
import tyro
from reporting.released import SCRIPTS, find_original

MAXIMA = {"minatar-asterix": 64.95, "minatar-breakout": 251.15, "minatar-freeway": 67.05}
GYM = {"like": "reppo_gymnasium", "env_id": "CartPole-v1"}
PPO = {"algo": "ppo_v", "m": None}


def write_run(root, score=1.0, seed=1, like="reppo_minatar_jax", rows=None, result=None, **config):
    """A run of format 2 with the defaults of the script `like`. A score of None diverges. The name says nothing."""
    folder = root / uuid.uuid4().hex
    folder.mkdir(parents=True)
    config = {
        "format": 2,
        "script": like,
        "env_id": "minatar-breakout",
        "seed": seed,
        **SCRIPTS[like].defaults,
        "eval_every": 0,
        "load": None,
        "output_dir": str(root),
        "code": "released",
        "parent": None,
        "command": f"{root}/{like}.py",
        "device": "cpu",
        "cores": 2,
        "versions": {SCRIPTS[like].library: "1"},
        "wandb_id": uuid.uuid4().hex,
    } | config
    (folder / "config.json").write_text(json.dumps(config))
    if score is None:
        (folder / "diverged.json").write_text('{"global_step": 300}')
    else:
        outcome = {"eval_return": score, "eval_returns": [score] * 2, "eval_capped": 1, "train_seconds": 9.0}
        (folder / "result.json").write_text(json.dumps(outcome | {"runs_together": 2} | (result or {})))
    if rows is None:
        rows = [{"global_step": 100 * i, "charts/episodic_return": (score or 0) * i / 3} for i in (1, 2, 3)]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


def write_seeds(root, scores, **config):
    return [write_run(root, score, seed, **config) for seed, score in enumerate(scores, start=1)]


def write_games(root, scores, **config):
    """Normalised (seeds, games) scores on MinAtar."""
    for column, (game, top) in zip(zip(*scores, strict=True), MAXIMA.items(), strict=False):
        write_seeds(root, [score * top for score in column], env_id=game, **config)


def write_child(root, parent, score, **changes):
    """What --load makes of the folder `parent`."""
    config = json.loads((parent / "config.json").read_text())
    own = {"parent": config, "load": str(parent), "wandb_id": uuid.uuid4().hex}
    like = find_original(config["script"], config, list(config["versions"]))
    return write_run(root, score, like=like, **config | own | changes)


def write_evaluation(root, parent, score, **changes):
    rows = [{"global_step": 0, "eval/return": score}]
    result = {"train_seconds": 0.0, "runs_together": 1}
    return write_child(root, parent, score, total_timesteps=0, rows=rows, result=result, **changes)


def make_report(*words):
    """Run the command, with no figures unless it asks for some. Returns the page without Markdown's escapes."""
    words = [str(word) for word in words]
    args = tyro.cli(report.Args, args=words if "--figures" in words else [*words, "--figures"])
    report.main(args)
    return re.sub(r"\\(.)", r"\1", (args.output / "report.md").read_text(encoding="utf-8"))


def table(page, caption):
    """The cells of the first table whose caption has these words, by the first cell of each row."""
    lines = page[page.index(caption) :].split("\n\n")[1].splitlines()
    rows = [line[2:-2].split(" | ") for line in lines[2:]]
    return {row[0]: row[1:] for row in rows}


def aggregates(page):
    return table(page, "(IQM)")


def returns(page):
    return table(page, "The mean evaluation return")


def labels(page):
    return list(table(page, "Each method's label"))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
