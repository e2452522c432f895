"""Small commands for each training script, and readers of what they write."""

import importlib
import json
from pathlib import Path

import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
SMALL = "--num-envs 4 --num-steps 16 --minibatch-size 32 --update-epochs 2 --eval-episodes 3 --eval-max-steps 40"
SMALL += " --total-timesteps 768"
CLASSIC = "--env-id Craftax-Classic-Symbolic-v1"
TINY = {
    "reppo_atari_envpool": f"{SMALL} --env-id Breakout-v5",
    "ppo_q_atari_envpool": f"{SMALL} --env-id Breakout-v5",
    "reppo_minatar_jax": SMALL,
    "pqn_minatar_jax": SMALL,
    "rnd_minatar_jax": SMALL,
    "reppo_craftax_jax": f"{SMALL} {CLASSIC}",
    "rnd_craftax_jax": f"{SMALL} {CLASSIC}",
    "reppo_gymnasium": SMALL,
    "visitation_minigrid_jax": "--num-steps 64 --total-timesteps 768 --buffer-size 100 --eval-episodes 3",
}


def parse(script, flags=""):
    return tyro.cli(importlib.import_module(script).Args, args=f"{TINY[script]} {flags}".split())


def train(script, output, flags=""):
    """Run the script's tiny command in this process. Returns the run folders."""
    module = importlib.import_module(script)
    module.main(tyro.cli(module.Args, args=[*TINY[script].split(), "--output-dir", str(output), *flags.split()]))
    return sorted(path.parent for path in output.glob("*/config.json"))


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def rows(folder):
    """The metrics, without the one that depends on the clock. Fails on anything but strict JSON."""

    def refuse(word):
        raise ValueError(word)

    parsed = [json.loads(line, parse_constant=refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{name: x for name, x in row.items() if name != "charts/SPS"} for row in parsed]


def weights(folder):
    return next(folder.glob("weights.*")).read_bytes()


def n_step_mixture(reward, terminated, done, value, gamma, lam):
    """The λ-return of one environment from its definition: a geometric mixture of n-step returns."""
    returns = np.zeros(len(reward))
    for start in range(len(reward)):
        earned = 0.0
        for n, t in enumerate(range(start, len(reward)), 1):
            earned += gamma ** (n - 1) * reward[t]
            n_step = earned + (0 if terminated[t] else gamma**n * value[t + 1])
            last = done[t] or t == len(reward) - 1
            returns[start] += lam ** (n - 1) * (1 if last else 1 - lam) * n_step
            if last:
                break
    return returns
