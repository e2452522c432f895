"""The launcher on one machine."""

import json
import re
import shlex
import shutil
import signal
from collections import Counter
from pathlib import Path

import joblib
import psutil
import pytest
from helpers import ROOT, SMALL
from launch_code import read_code
from launch_helpers import TOY, project_fixture, wait_until  # noqa: F401
from launch_lines import read_lines
from launch_local import cpu_share
from launch_records import make_folders, make_jobs


def test_lines_run_as_written_and_the_exit_code_is_the_verdict(project):
    odd = "my runs/$(touch x); 'a' *"
    jobs = "\ufefftoy.py\r\n"
    jobs += f"  {shlex.quote(str(project.folder))}/toy.py\t--seed 2 --output-dir {shlex.quote(odd)} # comment\n"
    jobs += "toy.py --seed 3 --fail 'Evaluation return 1: but then it broke'\n"
    jobs += "silent.py"
    project.write("silent.py")
    launcher = project.run(jobs)
    assert launcher.code == 1
    assert "3 of 4 jobs are finished" in launcher.text
    assert (project.folder / "runs/toy__rate=1__seed1__0123abcd/result.json").exists()
    assert (project.folder / odd / "toy__rate=1__seed2__0123abcd/result.json").exists()
    assert len(list((project.folder / odd).glob("logs/*.log"))) == 1
    assert not (project.folder / "x").exists()

    ((log, last_line),) = re.findall(r"FAILED .*--seed 3 .*\n  log: (.*)\n  (.*)", launcher.text)
    assert last_line == "Evaluation return 1: but then it broke"
    assert "starting" in Path(log).read_text()


def test_only_what_is_unfinished_edited_or_deleted_runs_again(project):
    assert project.run("toy.py --seed 1 # comment", "--seed", "7").code == 0
    jobs = "toy.py --seed 7\ntoy.py --seed 8"
    assert project.run(jobs).code == 0
    assert project.seeds() == [7, 8]

    project.write("toy.py", TOY.replace("RATE = 1", "RATE = 2"))
    assert project.run(jobs).code == 0
    assert project.seeds() == [7, 7, 8, 8]

    shutil.rmtree(project.folder / "runs/toy__rate=1__seed7__0123abcd")
    shutil.rmtree(project.folder / "runs/toy__rate=2__seed8__0123abcd")
    assert project.run(jobs).code == 0
    assert project.seeds() == [7, 7, 8, 8, 8]


@pytest.mark.parametrize(
    ("flags", "log", "exit_code", "expected"),
    [
        ("", "cpu: runs/a__seed1__00\n", "0", True),
        ("", "cpu: runs/a__seed1__00\n", "1", False),
        ("", "cpu: runs/a__seed1__00\n", "", False),
        ("", "cpu: runs/a__seed1__00\ncpu: runs/a__seed2__00\n", "0", False),
        ("", "The code differs from that of runs/b__seed1__00, so...\ncpu: runs/a__seed1__00\n", "0", True),
        ("", "names no run\n", "0", False),
        ("--load parent", "cpu: runs/a__seed1__00\n", "0", False),
    ],
)
def test_a_job_is_skipped_only_when_that_is_certain(project, monkeypatch, flags, log, exit_code, expected):
    monkeypatch.chdir(project.folder)
    (job,) = make_jobs(read_lines(f"toy.py {flags}".encode()))
    project.write("runs/a__seed1__00/result.json")
    project.write(job.log, log)
    project.write(job.exit_file, exit_code)
    assert job.is_finished() == expected


def test_a_real_run_is_the_same_run_with_and_without_the_launcher(project):
    """Its environment comes from the user's module, through an entry point in a second one."""
    project.write("own.py", "import gymnasium\ngymnasium.register('Own-v0', 'own_env:Own')\n")
    project.write("own_env.py", "from gymnasium.envs.classic_control import CartPoleEnv\nclass Own(CartPoleEnv): ...\n")
    line = f"""reppo_gymnasium.py --env-id own:Own-v0 --env-kwargs '{{"sutton_barto_reward": true}}' {SMALL}"""
    launcher = project.run(line)
    assert launcher.code == 0, launcher.text
    (result,) = project.folder.glob("runs/*/result.json")
    assert "logs/code" in json.loads(result.with_name("config.json").read_text())["command"]

    again = project.run(line)
    assert again.text.startswith("1 of 1 jobs are finished")

    by_hand = project.write("by_hand.sh", f'#!/bin/sh\nexec "$PYTHON" {shlex.quote(str(ROOT))}/{line}\n')
    by_hand.chmod(0o755)
    assert f"Already finished: runs/{result.parent.name}\n" in project.run("", script=by_hand).text


def test_a_bad_flag_is_shown_and_not_the_box_around_it(project):
    project.write("flags.py", "import tyro\ndef main(seed: int = 1): ...\ntyro.cli(main)\n")
    launcher = project.run("flags.py --sed 1")
    assert launcher.code == 1
    assert re.search(r"log: .*\n  Unrecognized options: --sed", launcher.text)


def test_a_job_that_the_system_kills_has_failed(project):
    project.write("greedy.py", "import signal\nsignal.raise_signal(signal.SIGKILL)\n")
    launcher = project.run("greedy.py")
    assert launcher.code == 1
    assert "FAILED (killed by signal 9): greedy.py" in launcher.text


def test_waiting_jobs_run_the_code_as_it_was_with_its_data(project):
    read_data = "import pathlib\nhere = pathlib.Path(__file__).parent\nprint({})\n"
    project.write("forks/fork.py", "import helper, package.inner\n" + TOY)
    edited = [
        project.folder / "forks/fork.py",
        project.write("forks/helper.py", "print('helper')"),
        project.write("own.py", read_data.format("(here / 'maps/a').read_text(), next(here.glob('*.txt')).name")),
        project.write("on_path/package/__init__.py"),
        project.write("on_path/package/inner.py", read_data.format("(here / 'data/b').read_text()")),
    ]
    project.write("maps/a", "map")
    project.write("level.txt")
    project.write("on_path/package/data/b", "table")
    project.write("forks/runs/earlier/config.json")
    jobs = "forks/fork.py --wait-for go\nforks/fork.py --seed 2 --env-id own:Env-v0"
    launcher = project.start(jobs, "--max-running", "1", PYTHONPATH="on_path")
    wait_until(project.starts)
    assert "1 queued, 1 running" in launcher.text
    for path in edited:
        path.write_text("raise SystemExit('edited')")
    project.write("go")
    assert launcher.wait().code == 0, launcher.text
    (log,) = project.folder.glob("runs/logs/*seed_2*.log")
    assert "helper\ntable\nmap level.txt\n" in log.read_text()
    assert Path(project.starts()[1]["argv"][0]).name == "fork.py"
    assert not list(project.folder.glob("runs/logs/code/*/runs")), "a report would count the runs behind this link"


def test_a_snapshot_holds_no_installed_library(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("wandb/offline-run/files/code.py")  # where wandb keeps its runs, which must not pass for the library
    (job,) = make_jobs(read_lines(b"reppo_gymnasium.py"))
    make_folders([job])
    copies = [path.name for path in job.snapshot.rglob("*.py") if not path.is_symlink()]
    assert copies == ["reppo_gymnasium.py"]


def test_a_syntax_error_is_refused_before_any_job_starts(project):
    with pytest.raises(SystemExit, match="broken.py is not valid Python"):
        read_code(project.write("broken.py", "def"))


def test_sigterm_to_a_list_stops_its_jobs_and_their_children(project):
    child = "import subprocess\nsubprocess.Popen(['sleep', '120'])\n"
    project.write("reppo_minatar_jax.py", child + TOY)
    shutil.copytree(ROOT / "benchmark", project.folder / "benchmark", ignore=shutil.ignore_patterns("results"))
    launcher = project.start("", "--wait-for", "never", script=project.folder / "benchmark/minatar_tuned.sh")
    wait_until(project.starts)
    job = psutil.Process(project.starts()[0]["pid"])
    processes = [job, *job.children()]
    assert len(processes) == 2
    launcher.process.terminate()
    assert launcher.wait().code == 128 + signal.SIGTERM
    assert all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


def test_a_second_launcher_waits_for_the_jobs_of_the_first(project):
    first = project.start("toy.py --wait-for go")
    wait_until(project.starts)
    second = project.start("toy.py --wait-for go")
    second.wait_to_say("1 running")
    project.write("go")
    assert first.wait().code == second.wait().code == 0
    assert project.seeds() == [1]


def test_jobs_with_no_use_for_a_gpu_get_a_core_each(project):
    cores = min(joblib.cpu_count(), 2)
    jobs = "\n".join(f"toy.py --seed {seed} --wait-for go" for seed in range(3))
    launcher = project.start(jobs, LOKY_MAX_CPU_COUNT=str(cores), CUDA_VISIBLE_DEVICES="0")
    wait_until(lambda: len(project.starts()) == cores)
    assert launcher.text == f"{3 - cores} queued, {cores} running, 0 finished, 0 failed\n"
    assert project.starts()[0]["env"]["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("line", "cores", "gigabytes", "at_once"),
    [
        ("reppo_gymnasium.py", 16, 64, 16),
        ("reppo_minatar_jax.py", 16, 64, 16),
        ("reppo_minatar_jax.py", 1, 64, 1),
        ("reppo_minatar_jax.py --num-seeds 3", 2, 64, 2),
        ("reppo_minatar_jax.py --num_seeds=3 --m 1 2", 16, 64, 3),
        ("reppo_atari_envpool.py", 16, 64, 1),
        ("reppo_craftax_jax.py", 16, 16, 3),
        ("reppo_craftax_jax.py --num-seeds 5", 16, 16, 1),
    ],
)
def test_cpu_jobs_fill_the_cores_as_far_as_memory_allows(line, cores, gigabytes, at_once):
    (job,) = make_jobs(read_lines(line.encode()))
    assert 1 // cpu_share(job, num_cores=cores, free_bytes=gigabytes * 10**9) == at_once


def test_every_script_but_the_gymnasium_one_can_use_a_gpu():
    scripts = [*ROOT.glob("*_jax.py"), *ROOT.glob("*_envpool.py"), ROOT / "reppo_gymnasium.py"]
    assert [script.name for script in scripts if not read_code(script).can_use_gpu] == ["reppo_gymnasium.py"]


def test_jobs_share_the_visible_gpus_but_a_timed_one_has_its_own(project):
    project.add_gpu_script()
    jobs = "gpu_toy.py --seed 0 --exp-name timing\n" + "\n".join(f"gpu_toy.py --seed {seed}" for seed in range(1, 9))
    launcher = project.start(jobs, "--wait-for", "go", CUDA_VISIBLE_DEVICES="3,5,6", JOBS_PER_GPU="3")
    wait_until(lambda: len(project.starts()) == 7)
    assert launcher.text == "2 queued, 7 running, 0 finished, 0 failed\n"
    variables = [start["env"] for start in project.starts()]
    shares = Counter((env["CUDA_VISIBLE_DEVICES"], env["XLA_PYTHON_CLIENT_MEM_FRACTION"]) for env in variables)
    assert shares == {("3", "0.75"): 1, ("5", "0.25"): 3, ("6", "0.25"): 3}


def test_the_users_share_of_gpu_memory_is_kept(project):
    project.add_gpu_script()
    project.run("gpu_toy.py", CUDA_VISIBLE_DEVICES="0", JOBS_PER_GPU="3", XLA_PYTHON_CLIENT_MEM_FRACTION=".1")
    assert project.starts()[0]["env"]["XLA_PYTHON_CLIENT_MEM_FRACTION"] == ".1"


def test_no_gpu_stops_with_the_reason_unless_cpu_is_given(project):
    project.add_gpu_script()
    refused = project.run("gpu_toy.py")
    assert refused.code == 1
    assert "can use no GPU: the driver is too old" in refused.text and "--cpu" in refused.text
    assert not (project.folder / "runs").exists()

    assert project.run("gpu_toy.py", "--cpu", CUDA_VISIBLE_DEVICES="0").code == 0
    assert project.starts()[0]["env"] == project.starts()[0]["env"] | {
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
    }


@pytest.mark.parametrize("script", ["minatar.sh", "atari.sh"])
def test_the_real_libraries_say_that_there_is_no_gpu(project, script):
    refused = project.run("", script=script)
    assert refused.code == 1
    assert re.search(r"can use no GPU: \w.*\n.*--cpu", refused.text)


def test_an_output_dir_that_cannot_be_made_is_named(project):
    refused = project.run("toy.py", "--output-dir", "toy.py/runs")
    assert refused.code == 1
    assert "toy.py/runs" in refused.text and "Traceback" not in refused.text
