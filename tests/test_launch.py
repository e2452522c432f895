"""The job lists, and how the launcher reads lines and options."""

import importlib
import shlex
from collections import Counter
from dataclasses import asdict
from functools import cache
from pathlib import Path

import launch
import pytest
from helpers import ROOT
from launch_helpers import project_fixture  # noqa: F401
from launch_lines import choose_games, read_lines


def commands(project, script, *flags):
    launcher = project.run("", "--dry-run", *flags, script=script)
    assert launcher.code == 0, launcher.text
    return [shlex.split(line)[1:] for line in launcher.text.splitlines()]


@cache
def parse(path, flags):
    return importlib.import_module(Path(path).stem).parse_args(list(flags))


def listed_runs(project, script):
    """The settings of each run, as its script reads them."""
    runs = []
    for path, *flags in commands(project, script):
        own = {}
        if "atari" in path:  # 700 lines that differ mostly in these, and each takes a while to parse
            assert flags[0:4:2] == ["--env-id", "--seed"]
            own = {"env_id": flags[1], "seed": int(flags[3])}
            flags = flags[4:]
        settings = asdict(parse(path, tuple(flags))) | own | {"script": Path(path).stem}
        seeds = range(settings["seed"], settings["seed"] + settings.pop("num_seeds", 1))
        values_of_m = settings["m"] if isinstance(settings.get("m"), tuple) else [settings.get("m")]
        runs += [settings | {"seed": seed, "m": m} for seed in seeds for m in values_of_m]
    assert len({str(run) for run in runs}) == len(runs), "a run is listed twice"
    return runs


def runs_per_game(runs):
    return list(Counter(run["env_id"] for run in runs if not run["exp_name"]).values())


def timed_methods(runs):
    return Counter((run["script"], run.get("algo"), run["env_id"]) for run in runs if run["exp_name"] == "timing")


def test_minatar_evaluates_only_the_methods_of_figure_8_and_times_those_of_figure_12(project):
    runs = listed_runs(project, "minatar.sh")
    assert runs_per_game(runs) == [200] * 4
    algos = ("reppo", "ppo_v", "ppo_q")
    assert timed_methods(runs) == {("reppo_minatar_jax", algo, "minatar-breakout"): 5 for algo in algos}
    with_curves = [run for run in runs if run["eval_every"]]
    assert runs_per_game(with_curves) == [110] * 4
    assert not timed_methods(with_curves)
    assert {run["m"] for run in with_curves} == {1.2, 1.4, None}


def test_atari_holds_table_6(project):
    runs = listed_runs(project, "atari.sh")
    assert runs_per_game(runs) == [70] * 10
    reppo = {(run["m"], run["ent_coef"]) for run in runs if run["script"] == "reppo_atari_envpool"}
    assert reppo == {(m, entropy) for m in (0.8, 0.9, 1, 1.2, 1.4) for entropy in (0, 0.01)}


def test_craftax_holds_table_1_and_times_four_methods(project):
    runs = listed_runs(project, "craftax.sh")
    assert runs_per_game(runs) == [40]
    assert list(timed_methods(runs).values()) == [5] * 4


@pytest.mark.parametrize(("script", "expected"), [("minatar_tuned.sh", [20] * 4), ("minigrid.sh", [90] * 6)])
def test_the_other_lists(project, script, expected):
    assert runs_per_game(listed_runs(project, script)) == expected


def test_flags_pass_on_as_text_and_games_can_be_chosen(project):
    odd = "my runs/$(touch x); 'a' * #1"
    passed_on = ["--seed=7", "--output-dir", odd, "--wandb-entity", odd]
    chosen = commands(project, "atari.sh", "--games", "alien,Hero", *passed_on)
    assert Counter(command[2] for command in chosen) == {"Alien-v5": 14, "Hero-v5": 14}
    assert all(command[-5:] == passed_on and "--seed" not in command for command in chosen)
    assert [path.name for path in project.folder.iterdir()] == ["toy.py"]


def test_help_names_every_option_and_variable(project):
    launcher = project.run("", "--help", script="atari.sh")
    assert launcher.code == 0
    for word in ("--dry-run", "--cpu", "--games", "--env-id", "--max-running", "PYTHON", "JOBS_PER_GPU", "SBATCH_GRES"):
        assert word in launcher.text


def test_a_missing_python_is_named(project):
    launcher = project.run("toy.py", PYTHON="no-such-python")
    assert launcher.code == 1
    assert "There is no no-such-python" in launcher.text


def read(text, *words):
    options = launch.parse_options(list(words))
    lines = read_lines(text.encode())
    if options.games:
        lines = choose_games(lines, options.games)
    return [line.with_flags(options.passed_on) for line in lines]


@pytest.mark.parametrize(
    ("text", "passed_on", "expected"),
    [
        ("bandits.py --seed 1  # it's a comment", "--seed 7", ["--seed", "7"]),
        ("bandits.py", "", []),
        ("\ufeff# comment\r\n\r\n \tbandits.py\t--m\t2\r\n", "", ["--m", "2"]),
        (f"{shlex.quote(str(ROOT))}/bandits.py --m 2", "", ["--m", "2"]),
        ("bandits.py --exp-name run#2 --load '#3' #4", "", ["--exp-name", "run#2", "--load", "#3"]),
        ("""bandits.py --env-kwargs '{"a": "b c"}' $HOME""", "", ["--env-kwargs", '{"a": "b c"}', "$HOME"]),
        ("bandits.py --num_seeds=3 --m 1 2 --x -1", "--num-seeds 2 --m=3", ["--x", "-1", "--num-seeds", "2", "--m=3"]),
        ("bandits.py --anneal-lr --no-clip", "--no-anneal-lr --clip=True", ["--no-anneal-lr", "--clip=True"]),
        ("bandits.py --exp-name timing", "--num-seeds 2 --exp-name x --m 3", ["--exp-name", "timing", "--m", "3"]),
    ],
)
def test_a_line_is_read_as_written(text, passed_on, expected):
    (line,) = read(text, *passed_on.split())
    assert line.script == ROOT / "bandits.py"
    assert line.arguments == expected


def test_a_script_is_found_in_the_repository_and_then_in_the_working_directory(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("bandits.py")
    scripts = [line.script for line in read("bandits.py\n./bandits.py\ntoy.py")]
    assert scripts == [ROOT / "bandits.py", project.folder / "bandits.py", project.folder / "toy.py"]


def test_lines_are_one_job_whatever_the_order_and_spelling_of_their_flags():
    text = "bandits.py --num-seeds 2 --m 1\nbandits.py --m 3 --m=1 --num_seeds=2 --output-dir ./runs/\n"
    first, same, other_flag, other_folder = read(text + "bandits.py --m 1\nbandits.py --m 1 --output-dir x")
    assert first.identity == same.identity
    assert len({first.identity, other_flag.identity, other_folder.identity}) == 3


def test_env_id_chooses_games_too():
    lines = read("bandits.py --env_id=own:Maze-v0\nbandits.py --env-id Pong-v5\nbandits.py", "--env-id", "own:maze")
    assert [line.arguments for line in lines] == [["--env_id=own:Maze-v0"]]


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("# nothing\n", "", "No jobs"),
        ("bandits.py\nmissing.py", "", "Line 2 .* no script missing.py"),
        ("bandits.py --exp-name 'a", "", "Line 1 .* quotation"),
        ("b\0a\0", "", "UTF-8"),
        ("bandits.py --env-id Alien-v5", "--games pong", "no 'pong'. It has: Alien-v5"),
        ("bandits.py --env-id Alien-v5", "--games alien,", "no ''"),
        ("bandits.py", "--games alien hero", "commas"),
        ("bandits.py", "--games", "--games needs one value"),
        ("bandits.py", "--cpu breakout", "before breakout"),
        ("bandits.py", "breakout", "before breakout"),
        ("bandits.py", "--max-running 0", "--max-running needs a whole number"),
        ("bandits.py", "--max-running nan", "--max-running needs a whole number"),
    ],
)
def test_bad_input_is_refused(text, words, message):
    with pytest.raises(SystemExit, match=message):
        read(text, *words.split())
