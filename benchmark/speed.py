"""Time scripts through the commands that users type.

    python benchmark/speed.py                                              # every script, on a short budget
    python benchmark/speed.py reppo_atari_envpool.py --env-id Qbert-v5     # one script; flags pass on to it

Prints a Markdown row for each command. JAX starts with an empty compilation cache, unless JAX_COMPILATION_CACHE_DIR
names one. `steps/s` is summed over the command's runs and leaves out their first iteration. `other` is what remains of
the whole command: evaluation, checkpoints, logging and exit.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import envpool
import joblib
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
BUDGETS = {
    "reppo_atari_envpool.py": "--total-timesteps 2e5",
    "ppo_q_atari_envpool.py": "--total-timesteps 2e5",
    "reppo_minatar_jax.py": "--total-timesteps 1e6",
    "pqn_minatar_jax.py": "--total-timesteps 1e6",
    "rnd_minatar_jax.py": "--total-timesteps 1e6",
    "reppo_craftax_jax.py": "--total-timesteps 2e5",
    "rnd_craftax_jax.py": "--total-timesteps 2e5",
    "reppo_gymnasium.py": "",
    "visitation_minigrid_jax.py": "--total-timesteps 1e4",
    "bandits.py": "",
    "landscapes.py": "",
}
COLUMNS = ("command", "whole s", "start-up s", "other s", "steps/s", "RAM GB", "GPU GB", "of bare emulator")


def emulator_rate(config: dict[str, Any], steps: int = 1000) -> float:
    """Steps/s of envpool alone under random actions, for long enough that games reset, which slows it."""
    options = {"episodic_life": True, "reward_clip": True, "repeat_action_probability": 0.1}
    count = config["num_envs"]
    envs = envpool.make(config["env_id"], "gymnasium", num_envs=count, num_threads=joblib.cpu_count(), **options)
    actions = np.random.default_rng(0).integers(envs.action_space.n, size=(steps, count))
    envs.reset()
    started = time.perf_counter()
    for action in actions:
        envs.step(action)
    return actions.size / (time.perf_counter() - started)


def training_figures(folders: list[Path], first_row_at: float, whole: float) -> dict[str, str]:
    training, steady_steps, steady_seconds, first_iterations = 0.0, 0, 0.0, []
    for folder in folders:
        result = json.loads((folder / "result.json").read_bytes())
        first = json.loads((folder / "metrics.jsonl").read_bytes().splitlines()[0])
        if first["global_step"] == result["global_step"]:
            sys.exit("--total-timesteps must cover at least two iterations")
        first_iterations.append(first["global_step"] / first["charts/SPS"])
        training += result["train_seconds"] / result.get("runs_together", 1)
        steady_seconds += (result["train_seconds"] - first_iterations[-1]) / result.get("runs_together", 1)
        steady_steps += result["global_step"] - first["global_step"]
    start_up, rate = first_row_at - first_iterations[0], steady_steps / steady_seconds
    figures = {"start-up s": f"{start_up:.1f}", "other s": f"{whole - start_up - training:.1f}"}
    figures |= {"steps/s": f"{rate:,.0f}", "GPU GB": f"{result.get('peak_gpu_bytes', 0) / 1e9:.2f}"}
    config = json.loads((folders[0] / "config.json").read_bytes())
    if "envpool" in config["versions"]:
        bare = emulator_rate(config)
        figures["of bare emulator"] = f"{rate / bare:.0%} of {bare:,.0f}"
    return figures


def measure(script: str, flags: list[str]) -> dict[str, str]:
    words = flags if "--total-timesteps" in flags else [*BUDGETS.get(Path(script).name, "").split(), *flags]
    with tempfile.TemporaryDirectory() as scratch:
        output, log = Path(scratch, "output"), Path(scratch, "log")
        command = [sys.executable, script if Path(script).exists() else str(ROOT / script), *words]
        env = {"JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "cache")), **os.environ}
        started, first_row_at = time.perf_counter(), 0.0
        with log.open("w") as file:
            process = subprocess.Popen([*command, "--output-dir", output], env=env, stdout=file, stderr=file)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if not first_row_at and any(path.stat().st_size for path in output.glob("*/metrics.jsonl")):
                first_row_at = time.perf_counter() - started
            time.sleep(0.02)
        whole, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            sys.exit(log.read_text())
        figures = {"command": f"`{shlex.join([script, *words])}`", "whole s": f"{whole:.1f}"}
        figures["RAM GB"] = f"{ended[2].ru_maxrss / (1e9 if sys.platform == 'darwin' else 1e6):.2f}"
        folders = sorted(path.parent for path in output.glob("*/result.json"))
        return figures | (training_figures(folders, first_row_at, whole) if folders else {})


def main(words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        return print(__doc__)
    scripts, flags = words[:1] or list(BUDGETS), words[1:]
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for script in scripts:
        figures = measure(script, flags)
        print(f"| {' | '.join(figures.get(column, '') for column in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
