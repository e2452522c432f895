"""Time scripts through the commands that users type.

    python benchmark/speed.py                                              # at sizes that suit the device
    python benchmark/speed.py reppo_atari_envpool.py --env-id Qbert-v5     # one script; flags pass on to it

Prints a Markdown row for each command. JAX starts with an empty compilation cache, unless JAX_COMPILATION_CACHE_DIR
names one. `steps/s` is summed over the runs that train at the same time, and leaves out each run's first iteration.
`other` is what remains of the whole command: evaluation, checkpoints, logging and exit.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import envpool
import joblib
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
SMALL_CRAFTAX = "--num-envs 64 --minibatch-size 512 --total-timesteps 1e4 --eval-episodes 8"
ON_A_CPU = [
    "reppo_atari_envpool.py --total-timesteps 4e4",
    "ppo_q_atari_envpool.py --total-timesteps 6e3 --num-envs 8",
    "reppo_minatar_jax.py --total-timesteps 6e5",
    "reppo_minatar_jax.py --total-timesteps 6e5 --num-seeds 4",
    "pqn_minatar_jax.py --total-timesteps 4e5",
    "rnd_minatar_jax.py --total-timesteps 4e5",
    f"reppo_craftax_jax.py {SMALL_CRAFTAX}",
    f"rnd_craftax_jax.py {SMALL_CRAFTAX}",
    "reppo_gymnasium.py --total-timesteps 1e5",
    "reppo_gymnasium.py --total-timesteps 1e5 --num-seeds 4",
    "visitation_minigrid_jax.py --total-timesteps 4e3",
    "bandits.py",
    "landscapes.py",
]
# Compiling takes most of the time here. To stay within 8 minutes, RND, PPO on Atari and the studies are left out.
ON_A_GPU = [
    "reppo_atari_envpool.py --total-timesteps 2e5 --eval-max-steps 1000",
    "reppo_minatar_jax.py --total-timesteps 5e6",
    "reppo_minatar_jax.py --total-timesteps 3e6 --num-seeds 20",
    "pqn_minatar_jax.py --total-timesteps 1e6 --num-seeds 10",
    "reppo_craftax_jax.py --total-timesteps 7e5 --eval-max-steps 100",
    "reppo_craftax_jax.py --total-timesteps 7e5 --eval-max-steps 100 --num-seeds 5",
    "visitation_minigrid_jax.py --total-timesteps 2e3 --num-seeds 15",
]
BUDGETS = {"atari": "2e5", "minatar": "1e6", "craftax": "2e5", "minigrid": "1e4"}  # steps of a script that is named
COLUMNS = ("command", "whole s", "start-up s", "other s", "steps/s", "RAM GB", "GPU GB", "of bare emulator")


def has_gpu() -> bool:
    """Asked in another process, because a child's peak memory counts from the size of its parent."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def emulator_rate(env_id: str, num_envs: int) -> float:
    """Steps/s of envpool alone under random actions."""
    steps = 1000  # long enough that games reset, which slows it
    envs = envpool.make(
        env_id,
        env_type="gymnasium",
        num_envs=num_envs,
        num_threads=joblib.cpu_count(),
        episodic_life=True,
        reward_clip=True,
        repeat_action_probability=0.1,
    )
    actions = np.random.default_rng(0).integers(envs.action_space.n, size=(steps, num_envs))
    envs.reset()
    started = time.perf_counter()
    for action in actions:
        envs.step(action)
    return actions.size / (time.perf_counter() - started)


class Timing(NamedTuple):
    whole_seconds: float
    first_row_seconds: float  # from the start until a run logged its first row
    peak_bytes: int  # of the largest process


def run_command(command: list[str], scratch: Path) -> Timing:
    env = {"JAX_COMPILATION_CACHE_DIR": str(scratch / "cache"), **os.environ}
    started = time.perf_counter()
    first_row_seconds = 0.0
    with (scratch / "log").open("w") as log:
        process = subprocess.Popen([*command, "--output-dir", scratch / "output"], env=env, stdout=log, stderr=log)
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if not first_row_seconds and any(path.stat().st_size for path in scratch.glob("output/*/metrics.jsonl")):
            first_row_seconds = time.perf_counter() - started
        if ended:
            break
        time.sleep(0.02)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, (scratch / "log").read_text())
    return Timing(
        whole_seconds=time.perf_counter() - started,
        first_row_seconds=first_row_seconds,
        peak_bytes=usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    )


def training_figures(folders: list[Path], timing: Timing) -> dict[str, str]:
    training_seconds = 0.0
    steady_seconds = 0.0
    steady_steps = 0
    first_iterations = []
    for folder in folders:
        result = json.loads((folder / "result.json").read_bytes())
        first_row = json.loads((folder / "metrics.jsonl").read_bytes().splitlines()[0])
        if first_row["global_step"] == result["global_step"]:
            sys.exit("--total-timesteps must cover at least two iterations")
        together = result.get("runs_together", 1)
        first_iterations.append(first_row["global_step"] / first_row["charts/SPS"])
        training_seconds += result["train_seconds"] / together
        steady_seconds += (result["train_seconds"] - first_iterations[-1]) / together
        steady_steps += result["global_step"] - first_row["global_step"]

    start_up = timing.first_row_seconds - first_iterations[0]
    rate = steady_steps / steady_seconds
    figures = {
        "start-up s": f"{start_up:.1f}",
        "other s": f"{timing.whole_seconds - start_up - training_seconds:.1f}",
        "steps/s": f"{rate:,.0f}",
        "GPU GB": f"{result.get('peak_gpu_bytes', 0) / 1e9:.2f}",
    }
    config = json.loads((folders[0] / "config.json").read_bytes())
    if "envpool" in config["versions"]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # for the reason in `has_gpu`
            bare = pool.submit(emulator_rate, config["env_id"], config["num_envs"]).result()
        figures["of bare emulator"] = f"{rate / bare:.0%} of {bare:,.0f}"
    return figures


def measure(script: str, flags: list[str]) -> dict[str, str]:
    path = Path(script) if Path(script).exists() else ROOT / script
    with tempfile.TemporaryDirectory() as scratch:
        timing = run_command([sys.executable, str(path), *flags], Path(scratch))
        folders = sorted(result.parent for result in Path(scratch).glob("output/*/result.json"))
        return {
            "command": f"`{shlex.join([script, *flags])}`",
            "whole s": f"{timing.whole_seconds:.1f}",
            "RAM GB": f"{timing.peak_bytes / 1e9:.2f}",
            **(training_figures(folders, timing) if folders else {}),
        }


def choose_commands(words: list[str]) -> list[list[str]]:
    if not words:
        return [line.split() for line in (ON_A_GPU if has_gpu() else ON_A_CPU)]
    script, *flags = words
    has_budget = any(flag.replace("_", "-").startswith("--total-timesteps") for flag in flags)
    for suite, steps in BUDGETS.items():
        if suite in Path(script).name and not has_budget:
            return [[script, "--total-timesteps", steps, *flags]]
    return [words]


def main(words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        return print(__doc__)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    failures = []
    for script, *flags in choose_commands(words):
        try:
            figures = measure(script, flags)
        except subprocess.CalledProcessError as error:  # time on a GPU is scarce, so go on with the others
            failures.append(f"{shlex.join([script, *flags])} failed:\n{error.output}")
            continue
        print(f"| {' | '.join(figures.get(column, '') for column in COLUMNS)} |", flush=True)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(sys.argv[1:])
