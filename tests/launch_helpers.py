"""What the launcher's tests share: a stand-in for a training script, and a way to start the launcher."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from helpers import ROOT

PATIENCE = 120  # seconds, after which a test fails instead of hanging

# Leaves a run's folder as a training script does, and notes how it was started. It never prints "Evaluation return".
TOY = f"""
import argparse, json, os, pathlib, sys, time
RATE = 1
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--output-dir", default="runs")
parser.add_argument("--env-id", default="")
parser.add_argument("--wait-for")
parser.add_argument("--fail")
args, _ = parser.parse_known_args()
if ":" in args.env_id:
    sys.path.append(os.getcwd())
    __import__(args.env_id.partition(":")[0])
start = dict(seed=args.seed, rate=RATE, argv=sys.argv, pid=os.getpid(), env=dict(os.environ))
start["env"] = {{name: x for name, x in start["env"].items() if name.startswith(("CUDA", "XLA", "JAX", "LOKY"))}}
with open("starts", "a") as starts:
    starts.write(json.dumps(start) + "\\n")
deadline = time.monotonic() + {PATIENCE}
while args.wait_for and not os.path.exists(args.wait_for) and time.monotonic() < deadline:
    time.sleep(0.02)
if args.fail:
    print("starting")
    sys.exit(args.fail)
folder = pathlib.Path(args.output_dir).expanduser() / f"toy__rate={{RATE}}__seed{{args.seed}}__0123abcd"
folder.mkdir(parents=True, exist_ok=True)
(folder / "result.json").write_text("{{}}")
print("Done:", folder)
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Launcher:
    """A launcher in the background."""

    def __init__(self, command, jobs, folder, env, output):
        self.output = output
        with output.open("wb") as file:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
            )
        with suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(jobs.encode())

    @property
    def text(self):
        return self.output.read_text()

    @property
    def code(self):
        return self.process.returncode

    def wait_to_say(self, words):
        wait_until(lambda: self.process.poll() is not None or words in self.text)
        assert words in self.text

    def wait(self):
        self.process.wait(PATIENCE)
        return self


class Project:
    """A user's folder, with toy.py in it. Unless a test changes `env`, jobs never reach a real Slurm or GPU."""

    def __init__(self, folder):
        self.folder = folder
        self.launchers = []
        ours = ("SBATCH_", "SLURM_", "XLA_", "JAX_PLATFORMS", "JOBS_PER_GPU", "LOKY_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.env |= {"PYTHON": sys.executable, "SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": ""}
        self.write("toy.py", TOY)

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def add_gpu_script(self):
        """gpu_toy.py, and an installed stand-in for JAX that sees as many GPUs as CUDA_VISIBLE_DEVICES names."""
        self.write("gpu_toy.py", "import jax\n" + TOY)
        self.write("libraries/jax-1.dist-info/METADATA")
        self.write(
            "libraries/jax.py",
            "import os\ndef device_count(kind):\n    if not os.environ['CUDA_VISIBLE_DEVICES']:\n"
            "        raise RuntimeError('the driver is\\ntoo old')\n"
            "    return len(os.environ['CUDA_VISIBLE_DEVICES'].split(','))\n",
        )
        self.env["PYTHONPATH"] = str(self.folder / "libraries")

    def start(self, jobs, *flags, script="launch.sh", **env):
        output = self.folder.parent / f"launcher{len(self.launchers)}.txt"
        command = [ROOT / "benchmark" / script, *flags]
        self.launchers.append(Launcher(command, jobs, folder=self.folder, env=self.env | env, output=output))
        return self.launchers[-1]

    def run(self, jobs, *flags, **options):
        return self.start(jobs, *flags, **options).wait()

    def starts(self):
        path = self.folder / "starts"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def seeds(self):
        return sorted(start["seed"] for start in self.starts())


def kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait(PATIENCE)


@pytest.fixture(name="project")
def project_fixture(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    for launcher in project.launchers:
        if launcher.process.poll() is None:
            kill_group(launcher.process)
