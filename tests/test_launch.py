"""The job lists and the launcher's local path."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest
import tyro
from helpers import ROOT, SMALL

ENV = {"PYTHON": sys.executable, "SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": ""}  # never submits, and sees no GPU


def launch(script, *flags, jobs="", cwd=None, **env):
    command = [ROOT / "benchmark" / script, *flags]
    return subprocess.run(command, input=jobs, cwd=cwd, env=os.environ | ENV | env, text=True, capture_output=True)


def commands(script, *flags):
    return [shlex.split(line) for line in launch(script, "--dry-run", *flags).stdout.splitlines()]


@pytest.mark.parametrize(
    ("script", "games", "runs"),
    [
        ("minatar.sh", 4, 200),
        ("minatar_tuned.sh", 4, 20),
        ("atari.sh", 10, 45),
        ("craftax.sh", 1, 40),
        ("minigrid.sh", 6, 90),
    ],
)
def test_every_listed_command_parses_and_no_run_is_listed_twice(script, games, runs):
    listed = []
    for _, path, *flags in commands(script):
        module = importlib.import_module(Path(path).stem)
        args = tyro.cli(module.Args, args=flags)
        module.check_sizes(args, 1, 10**12)
        variants = module.variants(args) if path.endswith("_jax.py") else [asdict(args)]
        seeds = range(args.seed, args.seed + getattr(args, "num_seeds", 1))
        listed += [(args.env_id, path, str(x | {"seed": seed})) for x in variants for seed in seeds]
    assert len(set(listed)) == len(listed) and list(Counter(x[0] for x in listed).values()) == [runs] * games


def test_flags_pass_on_as_text_and_games_can_be_chosen():
    odd = "my runs/$(touch x); 'a' *"
    chosen = commands("atari.sh", "--games", "alien,Hero", "--seed=7", "--output-dir", odd, "--wandb-entity", odd)
    assert len(chosen) == 18 and all(
        x[-6:] == ["--seed", "7", "--wandb-entity", odd, "--output-dir", odd] for x in chosen
    )
    assert len(commands("minatar.sh", "--env-id", "minatar-freeway")) == 14
    refused = launch("minatar.sh", "--games", "pong")
    assert refused.returncode and "minatar-breakout" in refused.stderr


@pytest.mark.parametrize("script", ["minatar.sh", "atari.sh"])
def test_no_gpu_stops_at_once(script, tmp_path):
    refused = launch(script, cwd=tmp_path)
    assert refused.returncode and "--cpu" in refused.stderr and not list(tmp_path.iterdir())


def test_a_failed_job_stops_no_other_and_only_the_unfinished_run_again(tmp_path):
    jobs = "reppo_gymnasium.py --env-id Nothing-v0\r\n# comment\n\n"
    jobs += "reppo_minatar_jax.py --num-seeds 2\nreppo_gymnasium.py --m 2"
    output, flags = tmp_path / "my runs", ["--cpu", *SMALL.split(), "--output-dir", "my runs"]
    first = launch("launch.sh", *flags, jobs=jobs, cwd=tmp_path)
    assert first.returncode and first.stderr.count("FAILED") == 1 and "Nothing-v0" in first.stderr
    assert len(list(output.glob("*/result.json"))) == 3
    assert "--env-id Nothing-v0 cannot" in (tmp_path / first.stderr.split("log: ")[1].strip()).read_text()

    shutil.rmtree(next(output.glob("CartPole*")))
    second = launch("launch.sh", *flags, jobs=jobs.partition("\n")[2], cwd=tmp_path)
    assert second.returncode == 0 and second.stdout.count("Running") == 1
    assert len(list(output.glob("*/result.json"))) == 3


def test_jobs_spread_over_the_visible_gpus(tmp_path):
    python = tmp_path / "fake python"  # two GPUs for the probe; a job waits until four have started
    python.write_text(
        '#!/bin/sh\n[ "$1" = -c ] && echo 2 && exit\necho "$CUDA_VISIBLE_DEVICES" >> used\n'
        "for i in $(seq 100); do [ $(wc -l < used) -ge 4 ] && exit; sleep 0.1; done\n"
    )
    python.chmod(0o755)
    jobs = "\n".join(f"x_jax.py --seed {seed}" for seed in range(4))
    launch("launch.sh", jobs=jobs, cwd=tmp_path, PYTHON=str(python), CUDA_VISIBLE_DEVICES="3,5", JOBS_PER_GPU="2")
    assert sorted((tmp_path / "used").read_text().split()) == ["3", "3", "5", "5"]


def test_speed_reports_a_real_command(capsys):
    import speed

    speed.main(["reppo_atari_envpool.py", *SMALL.split(), "--num-envs", "2"])
    row = dict(zip(speed.COLUMNS, capsys.readouterr().out.splitlines()[2].strip("| ").split(" | "), strict=True))
    assert 0 < float(row["start-up s"]) < float(row["whole s"]) and float(row["RAM GB"]) > 0.1
    assert "% of" in row["of bare emulator"]
