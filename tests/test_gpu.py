"""For a machine with a GPU: `python -m pytest -m gpu`. With JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES= it uses the CPU."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from graphs import eager, recorded_graph, three_iterations
from helpers import TINY, folders, killed_afterwards, read, rows

FORCED_TO_CPU = os.environ.get("JAX_PLATFORMS") == "cpu"
NO_GPU = "torch sees no GPU. To try these tests on the CPU, set JAX_PLATFORMS=cpu."
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (FORCED_TO_CPU or torch.cuda.is_available()), reason=NO_GPU)]


@pytest.mark.parametrize("script", [script for script in TINY if script != "reppo_gymnasium"])
def test_trains_is_killed_and_resumes(script, tmp_path):
    num_runs = 2 if script.endswith("_jax") else 1
    words = [*TINY[script].split(), "--checkpoint-every", "0", *["--num-seeds", "2"] * (num_runs == 2)]
    with killed_afterwards(script, words, tmp_path):
        pass
    first = next(path.parent for path in sorted(tmp_path.glob("runs/*/checkpoint")))
    first_row = (first / "metrics.jsonl").read_text().splitlines()[0]

    subprocess.run([sys.executable, f"{script}.py", *words], cwd=tmp_path, check=True, timeout=400)
    assert (first / "metrics.jsonl").read_text().splitlines()[0] == first_row  # with its timing: not trained again
    assert len(folders(tmp_path / "runs")) == num_runs
    for folder in folders(tmp_path / "runs"):
        assert [row["global_step"] for row in rows(folder)] == list(range(64, 769, 64))
        assert len({row["losses/value_loss"] for row in rows(folder)}) == 12
        assert (read(folder, "config")["device"] == "cpu") == FORCED_TO_CPU
        if not FORCED_TO_CPU:
            assert read(folder, "result")["runs_together"] == num_runs and read(folder, "result")["peak_gpu_bytes"] > 0


@pytest.mark.parametrize("script", ["reppo_atari_envpool", "ppo_q_atari_envpool"])
def test_captured_updates_equal_eager_ones(script, monkeypatch, capsys):
    module = importlib.import_module(script)
    # Both ways must see the same data, whatever capturing does to the stream of random numbers.
    act = module.act
    monkeypatch.setattr(module, "act", lambda agent, obs: (obs[:, -1].sum((1, 2)) % 4, *act(agent, obs)[1:]))
    monkeypatch.setattr(torch, "randperm", lambda size, device: torch.arange(size, device=device))
    torch.manual_seed(0)
    start = module.make_agent(module.Args(env_id="Breakout-v5")).state_dict()

    captured = three_iterations(module, recorded_graph if FORCED_TO_CPU else module.cuda_graph)
    plain = three_iterations(module, eager, compile_loss=False)
    assert torch.equal(captured[1]["obs"], plain[1]["obs"])
    for ours, theirs in zip(captured[0], plain[0], strict=True):
        for name in "losses/value_loss", "losses/entropy", "losses/grad_norm":
            assert ours[name] == pytest.approx(theirs[name], rel=0.2, abs=2e-3), name
    # Adam magnifies bfloat16's rounding in the smallest gradients, so compare the whole change of the weights.
    ours, theirs = (torch.cat([(x[2][name] - start[name]).flatten() for name in start]) for x in (captured, plain))
    assert torch.cosine_similarity(ours, theirs, 0) > 0.9 and 0.9 < ours.norm() / theirs.norm() < 1.1
