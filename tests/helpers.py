"""Small commands for each training script, and readers of what they write."""

import importlib
import json
import shlex
import shutil
import subprocess
import sys
import time
import types
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest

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
AS_FORMAT_1 = {"reppo_gymnasium": "--no-normalize-obs --no-normalize-reward --no-mask-actions"}
COMPILED = {}


def parse(script, flags=""):
    return importlib.import_module(script).parse_args(shlex.split(f"{TINY[script]} {flags}"))


def command(module, words):
    """Run a command in this process. JAX programs are kept between commands, and runs take turns unless in JAX."""
    args = module.parse_args([str(word) for word in words])
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(module, "Programs"):
            patch.setattr(module, "Programs", partial(shared_programs, module, module.Programs))
        if hasattr(module, "train_side_by_side"):  # a fork is unsafe once JAX has started
            patch.setattr(module, "train_side_by_side", partial(in_turn, module.train_side_by_side))
        module.main(args)


def shared_programs(module, compile_programs, runs, args):
    not_traced = {*module.INCIDENTAL_FLAGS, "seed", "m", "eval_every", "exp_name", "load"}
    traced = tuple(value for name, value in asdict(args).items() if name not in not_traced)
    key = (module, module.init, module.jax.default_backend(), len(runs), bool(args.load), traced)
    if key not in COMPILED:
        COMPILED[key] = compile_programs(runs, args)
    return COMPILED[key]


def in_turn(train_side_by_side, runs, max_processes):
    train_side_by_side(runs, 1)


def folders(output):
    return sorted(path.parent for path in output.glob("*/config.json"))


def train(script, output, flags="", module=None):
    """Run the script's tiny command, or that of an edited `module`. Returns the run folders."""
    words = [*TINY[script].split(), "--output-dir", output, *shlex.split(flags)]
    command(module or importlib.import_module(script), words)
    return folders(output)


def load(script, parent, output, flags="--total-timesteps 0"):
    """Run `--load parent` with no other flags than these. Returns the new folder."""
    before = folders(output)
    command(importlib.import_module(script), ["--load", parent, "--output-dir", output, *shlex.split(flags)])
    (folder,) = set(folders(output)) - set(before)
    return folder


def refusal(capsys, function, *arguments):
    """What a failing command says."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        function(*arguments)
    assert stopped.value.code not in (0, None)
    return f"{stopped.value.code} {capsys.readouterr().err}"


def edited(script, folder, *replacements, name=None):
    """Import a copy of a script, with (old, new) pairs of text replaced."""
    text = (ROOT / f"{script}.py").read_text()
    for old, new in replacements:
        assert old in text, old
        text = text.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name or script}.py"
    path.write_text(text)
    module = sys.modules[f"copy_{len(sys.modules)}"] = types.ModuleType(f"copy_{len(sys.modules)}")
    module.__file__ = str(path)
    exec(compile(text, path, "exec"), vars(module))
    return module


@contextmanager
def interrupted_at(module, steps):
    """Stands for a kill, just after the row for `steps` was written."""
    log = module.Run.log

    def interrupting_log(run, iteration, metrics):
        log(run, iteration, metrics)
        if iteration * run.args.batch_size == steps:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module.Run, "log", interrupting_log)
        patch.setattr(module.filelock.FileLock, "acquire", lambda *_, **__: None)  # the runs are never closed
        yield


FREEZE = """
import gc, os, signal, sys
gc.disable()
import {script} as script
script.evaluate = lambda *_, **__: None  # it is killed long before, so it need not compile this
log = script.Run.log
def freezing_log(run, iteration, metrics):
    log(run, iteration, metrics)
    if iteration == 3:
        open("frozen", "w").close()
        os.kill(os.getpid(), signal.SIGSTOP)
script.Run.log = freezing_log
script.main(script.parse_args(sys.argv[1:]))
"""


def wait_for(condition, process, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, "the command ended early"
        assert time.monotonic() < deadline, "the command took too long"
        time.sleep(0.01)


@contextmanager
def killed_afterwards(script, words, cwd):
    """A lone copy of the script in a process of its own, stopped in its third iteration and then killed with -9."""
    shutil.copy(ROOT / f"{script}.py", cwd)
    process = subprocess.Popen([sys.executable, "-c", FREEZE.format(script=script), *map(str, words)], cwd=cwd)
    try:
        wait_for((cwd / "frozen").exists, process)
        yield
    finally:
        process.kill()
        process.wait()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


def plain_ppo_loss(logits, value, action, old_log_prob, old_value, returns, advantage, args):
    """PPO's losses from their definitions, one sample at a time in float64. Values are (B,) or (B, critics)."""
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / advantage.std()
    parts = {name: [] for name in ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")}
    for i in range(len(logits)):
        probs = np.exp(logits[i]) / np.exp(logits[i]).sum()
        ratio = probs[action[i]] / np.exp(old_log_prob[i])
        limited = min(ratio, 1 + args.clip_coef) if advantage[i] > 0 else max(ratio, 1 - args.clip_coef)
        nearest = np.median([old_value[i] - args.clip_coef, value[i], old_value[i] + args.clip_coef], 0)
        gap = np.maximum(abs(value[i] - returns[i]), args.clip_vloss * abs(nearest - returns[i]))
        parts["policy_loss"].append(-limited * advantage[i])
        parts["value_loss"].append((gap**2).sum() / 2)
        parts["entropy"].append(-probs @ np.log(probs))
        parts["approx_kl"].append(ratio - 1 - np.log(ratio))
        parts["clipfrac"].append(not 1 - args.clip_coef <= ratio <= 1 + args.clip_coef)
    means = {name: np.mean(values) for name, values in parts.items()}
    total = means["policy_loss"] + args.vf_coef * means["value_loss"] - args.ent_coef * means["entropy"]
    return total, {f"losses/{name}": mean for name, mean in means.items()}
