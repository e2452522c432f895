"""The launcher on a stand-in for Slurm, whose tasks start only when a test says so."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launch_helpers import PATIENCE, TOY, kill_group, project_fixture, wait_until  # noqa: F401
from launch_lines import read_lines
from launch_records import make_jobs
from launch_sbatch import MAX_REQUEUES, default_options, request_of, sbatch_environment

# A task is a file in queue/ that holds its line of squeue's output.
SBATCH = """
import json, os, pathlib, sys
slurm = pathlib.Path(sys.argv[0]).parent
*words, script = sys.argv[1:]
options = dict(word.partition("=")[::2] for word in words)
size = int(options["--array"].partition("%")[0].removeprefix("0-")) + 1
if size > int(os.environ.get("MAX_ARRAY_SIZE", 1001)):
    sys.exit("sbatch: error: Invalid job array specification")
if size + len(os.listdir(slurm / "queue")) > int(os.environ.get("MAX_SUBMIT_JOBS", 10000)):
    sys.exit("sbatch: error: AssocMaxSubmitJobLimit")
array_id = len(os.listdir(slurm / "arrays")) + 1
(slurm / "arrays" / str(array_id)).write_text(json.dumps(options | {"script": script, "size": size}))
for index in range(size):
    (slurm / "new").write_text(f"{index} PENDING {script}\\n")
    (slurm / "new").replace(slurm / "queue" / f"{array_id}_{index}")
"""
SQUEUE = """
cd "$(dirname "$0")"
if [ -e down ]; then echo "Unable to contact slurm controller" >&2; exit 1; fi
echo "N/A RUNNING /another/project/job.sh"
cat queue/* 2> /dev/null
exit 0
"""


class Slurm:
    def __init__(self, project):
        self.project = project
        self.folder = project.folder.parent / "slurm"
        self.processes = []
        (self.folder / "queue").mkdir(parents=True)
        (self.folder / "arrays").mkdir()
        project.write(self.folder / "sbatch.py", SBATCH)
        commands = {
            "sbatch": f'exec {shlex.quote(sys.executable)} -S "$0.py" "$@"',
            "squeue": SQUEUE,
            "scontrol": 'echo "$@" >> "$0.calls"',
        }
        for name, text in commands.items():
            project.write(self.folder / name, f"#!/bin/sh\n{text}\n").chmod(0o755)
        project.env["PATH"] = f"{self.folder}{os.pathsep}{project.env['PATH']}"
        del project.env["SLURM_JOB_ID"]

    def arrays(self):
        return [json.loads(path.read_text()) for path in sorted((self.folder / "arrays").iterdir())]

    def queue(self):
        return sorted(os.listdir(self.folder / "queue"))

    def set_state(self, task, state):
        path = self.folder / "queue" / task
        self.project.write(self.folder / "changed", re.sub("[A-Z]+", state, path.read_text(), count=1)).replace(path)

    def start(self, task, **env):
        array_id, index = task.split("_")
        array = json.loads((self.folder / "arrays" / array_id).read_text())
        output = re.sub("%(.)", lambda match: {"%": "%", "a": index}[match[1]], array["--output"])
        env |= {"SLURM_JOB_ID": "99", "SLURM_ARRAY_JOB_ID": array_id, "SLURM_ARRAY_TASK_ID": index}
        env = self.project.env | {"SLURM_CPUS_ON_NODE": "3"} | env
        self.set_state(task, "RUNNING")
        with open(output, "ab" if array["--open-mode"] == "append" else "wb") as log:
            command = ["bash", array["script"]]
            process = subprocess.Popen(command, cwd="/", env=env, stdout=log, stderr=log, start_new_session=True)
        self.processes.append(process)
        return process

    def remove(self, task):
        (self.folder / "queue" / task).unlink()

    def run(self, task, **env):
        exit_code = self.start(task, **env).wait(PATIENCE)
        self.remove(task)
        return exit_code

    def drain(self, launcher, **env):
        """Run whatever is submitted until the launcher ends."""

        def has_ended():
            for task in self.queue():
                self.run(task, **env)
            return launcher.process.poll() is not None

        wait_until(has_ended)
        return launcher


@pytest.fixture
def slurm(project):
    slurm = Slurm(project)
    yield slurm
    for process in slurm.processes:
        if process.poll() is None:
            kill_group(process)


def seeds(count):
    return "\n".join(f"toy.py --seed {seed}" for seed in range(count))


def test_verdicts_and_counts_with_another_locale_on_the_node(project, slurm):
    output_dir = "résultats 100%a/$(touch x) 'a'"
    jobs = "toy.py --seed 1\ntoy.py --seed 2 --fail 'it broke'\ntoy.py --seed 3"
    launcher = project.start(jobs, "--output-dir", output_dir)
    launcher.wait_to_say("3 queued, 0 running, 0 finished, 0 failed")
    assert slurm.run("1_0", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0") == 0
    assert slurm.run("1_1") == 1
    slurm.set_state("1_2", "RUNNING")
    launcher.wait_to_say("0 queued, 1 running, 1 finished, 1 failed")
    slurm.remove("1_2")
    assert launcher.wait().code == 1
    assert len(list((project.folder / output_dir).glob("*/result.json"))) == 1
    assert project.starts()[0]["env"]["LOKY_MAX_CPU_COUNT"] == "3"

    broken, cancelled = re.findall(r"FAILED \((.*?)\).*\n  log: (.*)\n  (.*)", launcher.text)
    assert (broken[0], broken[2]) == ("exit code 1", "it broke")
    assert cancelled[0] == "cancelled or killed"
    assert Path(broken[1]).is_file() and Path(cancelled[1]).is_file()


def test_a_second_command_submits_only_what_is_neither_in_the_queue_nor_finished(project, slurm):
    first = project.start(seeds(3))
    first.wait_to_say("All jobs are submitted")
    first.process.terminate()
    first.wait()
    slurm.run("1_0")
    slurm.set_state("1_1", "RUNNING")
    second = project.start(seeds(4))
    second.wait_to_say("2 queued, 1 running, 1 finished, 0 failed")
    assert [array["size"] for array in slurm.arrays()] == [3, 1]
    assert slurm.drain(second).code == 0
    assert project.seeds() == [0, 1, 2, 3]


def test_two_launchers_at_once_submit_each_job_once(project, slurm):
    launchers = [project.start(seeds(4), MAX_ARRAY_SIZE="1") for _ in range(2)]
    for launcher in launchers:
        launcher.wait_to_say("All jobs are submitted")
    assert len(slurm.queue()) == 4


def test_a_waiting_job_runs_the_code_as_submitted_and_the_edit_follows_it(project, slurm):
    first = project.start("toy.py")
    first.wait_to_say("All jobs are submitted")
    project.write("toy.py", TOY.replace("RATE = 1", "RATE = 2"))
    second = project.start("toy.py")
    second.wait_to_say("with earlier code")
    assert slurm.queue() == ["1_0"]
    assert slurm.drain(second).code == first.wait().code == 0
    assert [start["rate"] for start in project.starts()] == [1, 2]


def test_a_task_requeues_itself_alone_at_its_time_limit_and_is_no_failure(project, slurm):
    launcher = project.start("toy.py --wait-for go")
    launcher.wait_to_say("1 queued")
    (array,) = slurm.arrays()
    assert "--requeue" in array and array["--signal"].startswith("B:USR1@")
    task = slurm.start("1_0")
    wait_until(project.starts)
    task.send_signal(signal.SIGUSR1)
    calls = slurm.folder / "scontrol.calls"
    wait_until(lambda: calls.exists() and calls.read_text())
    assert calls.read_text() == "requeue 1_0\n"
    os.killpg(task.pid, signal.SIGTERM)  # as Slurm does on a requeue, and on a preemption
    task.wait(PATIENCE)
    slurm.set_state("1_0", "PENDING")

    task = slurm.start("1_0", SLURM_RESTART_COUNT=str(MAX_REQUEUES))
    wait_until(lambda: len(project.starts()) == 2)
    task.send_signal(signal.SIGUSR1)
    (log,) = project.folder.glob("runs/logs/*.log")
    wait_until(lambda: log.read_text().count("The time limit is near") == 2)
    project.write("go")
    assert task.wait(PATIENCE) == 0
    assert calls.read_text() == "requeue 1_0\n"
    slurm.remove("1_0")
    assert launcher.wait().code == 0


def test_a_refusal_shows_sbatchs_message_and_blames_no_job(project, slurm):
    launcher = project.run(seeds(450), MAX_SUBMIT_JOBS="0")
    assert launcher.code == 1
    assert (
        launcher.text
        == "Slurm refuses even one task, with 450 left to submit:\nsbatch: error: AssocMaxSubmitJobLimit\n"
    )
    assert not list(project.folder.glob("runs/logs/slurm/*"))


def test_a_path_that_slurm_would_change_is_refused(project, slurm):
    launcher = project.run("toy.py", "--output-dir", "back\\slash")
    assert launcher.code == 1 and "backslash" in launcher.text
    assert not slurm.arrays()


def test_arrays_are_split_to_fit_and_the_rest_follow_as_the_queue_empties(project, slurm):
    launcher = project.start(seeds(6), MAX_ARRAY_SIZE="3", MAX_SUBMIT_JOBS="4")
    launcher.wait_to_say("AssocMaxSubmitJobLimit")
    assert [array["size"] for array in slurm.arrays()] == [3, 1]
    assert slurm.drain(launcher).code == 0
    assert project.seeds() == list(range(6))


def test_a_throttle_holds_across_arrays(project, slurm):
    launcher = project.start(seeds(6), "--max-running", "2", MAX_ARRAY_SIZE="3")
    launcher.wait_to_say("6 queued")
    assert [array["--array"] for array in slurm.arrays()] == ["0-2%2"]
    assert slurm.drain(launcher).code == 0
    assert [array["--array"] for array in slurm.arrays()] == ["0-2%2"] * 2


def test_a_silent_controller_is_an_error_at_first_and_later_a_delay(project, slurm):
    down = project.write(slurm.folder / "down")
    refused = project.run("toy.py")
    assert refused.code == 1 and "Unable to contact" in refused.text
    down.unlink()
    launcher = project.start("toy.py")
    launcher.wait_to_say("1 queued")
    down.touch()
    launcher.wait_to_say("Trying again")
    down.unlink()
    assert slurm.drain(launcher).code == 0


def test_a_gpu_task_that_finds_no_gpu_fails_with_the_reason(project, slurm):
    project.add_gpu_script()
    launcher = project.start("gpu_toy.py --seed 1\ngpu_toy.py --seed 2\ntoy.py --seed 3")
    launcher.wait_to_say("3 queued")
    assert ["--gres=gpu:1" in Path(array["script"]).read_text() for array in slurm.arrays()] == [True, False]
    assert slurm.run("1_0", CUDA_VISIBLE_DEVICES="0") == 0
    assert slurm.drain(launcher).code == 1
    assert "can use no GPU: the driver is too old" in launcher.text
    assert project.seeds() == [1, 3]


@pytest.mark.parametrize(
    ("line", "cpu", "variables", "options", "variables_kept"),
    [
        ("reppo_minatar_jax.py", False, "", "--cpus-per-task=4 --mem=16G --gres=gpu:1", ""),
        ("reppo_minatar_jax.py", True, "GRES=gpu:1,disk:5", "--cpus-per-task=4 --mem=16G", "GRES=disk:5"),
        ("reppo_atari_envpool.py", False, "CPUS_PER_TASK=16 GPUS=1", "--cpus-per-task=16 --mem=16G", None),
        ("reppo_minatar_jax.py", False, "MEM_PER_CPU=2G", "--cpus-per-task=4 --gres=gpu:1", None),
        ("reppo_minatar_jax.py", False, "MEM_PER_GPU=2G", "--cpus-per-task=4 --gres=gpu:1", None),
        ("reppo_gymnasium.py", False, "GRES=gpu:1 MEM_PER_GPU=2G QOS=a", "--cpus-per-task=1 --mem=16G", "QOS=a"),
        ("reppo_gymnasium.py --num-seeds 3", False, "MEM_PER_CPU=", "--cpus-per-task=3 --mem=16G", ""),
    ],
)
def test_what_a_task_asks_for(monkeypatch, line, cpu, variables, options, variables_kept):
    def with_prefix(text):
        return dict(f"SBATCH_{pair}".split("=") for pair in text.split())

    monkeypatch.setattr(os, "environ", with_prefix(variables))
    (job,) = make_jobs(read_lines(line.encode()))
    request = request_of(job, cpu)
    assert default_options(request) == ["--job-name=reppo", "--time=12:00:00", "--ntasks=1", *options.split()]
    assert sbatch_environment(request) == with_prefix(variables if variables_kept is None else variables_kept)
