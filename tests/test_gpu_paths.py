"""The branches that a GPU takes, forced on the CPU. `test_gpu.py` runs them on a real one."""

import importlib
import subprocess
import sys
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from graphs import eager, recorded_graph, three_iterations
from helpers import ROOT, SMALL, edited, folders, interrupted_at, parse, read, refusal, rows, train, weights

import reppo_atari_envpool as atari
import reppo_minatar_jax as minatar

TWO_POOLS = {"num_pools": 2, "has_bfloat16": False}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@cache
def eager_result():
    return three_iterations(atari, eager, **TWO_POOLS)


@pytest.mark.parametrize(("script", "has_bfloat16"), [("reppo_atari_envpool", True), ("ppo_q_atari_envpool", False)])
def test_replaying_as_a_cuda_graph_does_equals_eager_training(script, has_bfloat16):
    run = partial(three_iterations, importlib.import_module(script), num_pools=2, has_bfloat16=has_bfloat16)
    assert_equal(run(recorded_graph), run(eager))


FAULTS = {
    "a rebound learning rate": ("self.rate.fill_(rate)", 'self.optimizer.param_groups[0]["lr"] = torch.tensor(rate)'),
    "a rebound observation": ("self.obs.copy_(torch.where(", "self.obs = (torch.where("),
    "a dropped clone": (
        "torch.stack(list(metrics.values())))  # a copy, as the next step overwrites them\n"
        "        return dict(zip(metrics, torch.stack(history)",
        "list(metrics.values()))\n        return dict(zip(metrics, torch.stack([torch.stack(x) for x in history])",
    ),
    "item": ("samples.valid.sum().clamp(min=1)", "max(1, samples.valid.sum().item())"),
}


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_replay_catches_faults_that_eager_training_hides(fault, tmp_path):
    if fault is None:
        return assert_equal(three_iterations(atari, recorded_graph, **TWO_POOLS), eager_result())
    faulty = edited("reppo_atari_envpool", tmp_path, FAULTS[fault])
    assert_equal(three_iterations(faulty, eager, **TWO_POOLS), eager_result())
    with pytest.raises((AssertionError, RuntimeError), match="not equal|cannot be captured"):
        assert_equal(three_iterations(faulty, recorded_graph, **TWO_POOLS), eager_result())


def test_the_loss_traces_as_one_graph_and_equals_the_eager_one(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend="aot_eager"))
    run = partial(three_iterations, atari, eager, has_bfloat16=True)
    torch.testing.assert_close(run(compile_loss=True), run(compile_loss=False), atol=2e-3, rtol=0.03)
    assert "uncompiled" not in capsys.readouterr().out


def test_with_no_c_compiler_the_compiled_branch_still_trains(tmp_path):
    forced = """
import sys, reppo_atari_envpool as script
hardware = script.choose_hardware()._replace(compile_loss=True, num_pools=2)
script.choose_hardware = lambda: hardware
script.main(script.parse_args(sys.argv[1:]))
"""
    command = [
        sys.executable,
        "-c",
        forced,
        *SMALL.split(),
        "--total-timesteps",
        "128",
        "--output-dir",
        tmp_path / "runs",
    ]
    env = {"PATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "uncompiled loss" in said and "compiler" in said and "torch has no GPU: " in said
    assert rows(folders(tmp_path / "runs")[0])[-1]["losses/grad_norm"] > 0


@pytest.mark.parametrize(
    ("flags", "expected"), [({"avx512_bf16": True}, True), ({"amx_bf16": True}, True), ({"avx512_f": True}, False)]
)
def test_a_cpu_uses_bfloat16_only_where_it_is_native(flags, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    monkeypatch.setattr(atari, "choose_hardware", atari.choose_hardware.__wrapped__)
    assert atari.make_agent(atari.Args()).mixed_precision is expected


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", jnp.float32), ("8.0", jnp.bfloat16), ("12.0", jnp.bfloat16)]
)
def test_jax_uses_bfloat16_from_compute_capability_8(capability, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=capability)])
    assert minatar.fast_dtype() is expected


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.parametrize("script", ["reppo_minatar_jax", "pqn_minatar_jax", "rnd_minatar_jax"])
def test_a_bfloat16_batch_that_is_killed_between_two_checkpoints_goes_on_together(script, as_on_a_gpu, tmp_path):
    module = importlib.import_module(script)
    whole = train(script, tmp_path / "whole", "--num-seeds 2")
    save = module.Run.save_checkpoint
    with pytest.MonkeyPatch.context() as patch, interrupted_at(module, 448):
        # Seed 1 has saved its sixth iteration, and seed 2 only its third.
        patch.setattr(
            module.Run, "save_checkpoint", lambda run, x: run.iteration * run.flags["seed"] == 6 and save(run, x)
        )
        train(script, tmp_path / "killed", "--num-seeds 2 --checkpoint-every 0")
    kept = [
        (x / "metrics.jsonl").read_text().splitlines()[:n]
        for x, n in zip(folders(tmp_path / "killed"), (6, 3), strict=True)
    ]

    resumed = train(script, tmp_path / "killed", "--num-seeds 2")
    for folder, unbroken, lines in zip(resumed, whole, kept, strict=True):
        assert weights(folder) == weights(unbroken) and rows(folder) == rows(unbroken)
        assert (folder / "metrics.jsonl").read_text().splitlines()[: len(lines)] == lines
        assert read(folder, "result")["runs_together"] == 2
    assert weights(whole[0]) != weights(whole[1])


@pytest.mark.parametrize("script", ["reppo_craftax_jax", "rnd_craftax_jax", "reppo_minatar_jax"])
def test_a_bfloat16_network_stays_close_to_float32(script, monkeypatch):
    module, args = importlib.import_module(script), parse(script)
    key = jax.random.PRNGKey(0)
    if "craftax" in script:
        obs = module.pack(jax.random.bernoulli(key, 0.1, (8, 1345)) * 1.0, args)
    else:
        obs = jax.random.bernoulli(key, 0.1, (8, 10, 10, 4))
    shapes = jax.eval_shape(module.make_network(args).init, key, obs)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 20), shapes)
    exact = jax.jit(lambda params: module.forward(params, obs, args))(params)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for fast, slow in zip(jax.jit(lambda params: module.forward(params, obs, args))(params), exact, strict=True):
        assert fast.dtype == jnp.float32 and 0 < abs(fast - slow).max() < 0.03 * abs(slow).max()


def test_a_batch_equals_lone_runs_and_outlives_a_bad_one(tmp_path, capsys, monkeypatch):
    alone = train("reppo_minatar_jax", tmp_path / "alone", "--num-seeds 2")
    init = minatar.init
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(minatar, "fast_dtype", lambda: jnp.float32)
    monkeypatch.setattr(
        minatar, "init", lambda seed, m, loaded, args: init(seed, jnp.where(m < 1, jnp.nan, m), loaded, args)
    )
    assert "2 of 4 runs failed" in refusal(
        capsys, train, "reppo_minatar_jax", tmp_path / "batch", "--num-seeds 2 --m 0.5 1.2"
    )
    finished = sorted(path.parent for path in tmp_path.glob("batch/*/result.json"))
    assert len(list(tmp_path.glob("batch/*/diverged.json"))) == 2
    for single, batched in zip(alone, finished, strict=True):
        assert read(batched, "result")["runs_together"] == 4
        assert rows(batched) == [pytest.approx(row, abs=1e-3) for row in rows(single)]


def test_no_checkpoint_follows_the_last_iteration_though_a_run_has_failed(as_on_a_gpu, tmp_path, monkeypatch):
    log = minatar.Run.log
    poison = {1: {"losses/value_loss": np.nan}, 2: {"charts/m": None}}
    monkeypatch.setattr(minatar.Run, "log", lambda run, i, metrics: log(run, i, metrics | poison[run.flags["seed"]]))
    monkeypatch.setattr(minatar.Batch, "evaluate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("reppo_minatar_jax", tmp_path, "--num-seeds 2 --checkpoint-every 0")
    (checkpoint,) = tmp_path.glob("*/checkpoint")
    assert minatar.decode_checkpoint(checkpoint.read_bytes()).iteration == 11


def test_as_many_runs_as_fit_train_together_and_the_rest_follow(as_on_a_gpu, tmp_path, monkeypatch):
    sizes = []

    def bytes_needed(programs, real=minatar.Programs.bytes_needed):
        sizes.append(programs.size)
        assert real(programs) > 3 * 4 * 60_000 * programs.size  # at least the parameters, and Adam's two copies
        return programs.size * 10**9

    monkeypatch.setattr(minatar.Programs, "bytes_needed", bytes_needed)
    monkeypatch.setattr(minatar, "device_bytes", lambda: 25 * 10**8)
    trained = train("reppo_minatar_jax", tmp_path, "--num-seeds 3")
    assert sorted(set(sizes)) == [2, 3] and [read(x, "result")["runs_together"] for x in trained] == [2, 2, 1]
    assert len({weights(folder) for folder in trained}) == 3


def test_jobs_share_no_autotuning_cache(tmp_path):
    jax.config.update("jax_persistent_cache_enable_xla_caches", "all")
    train("reppo_minatar_jax", tmp_path)
    assert jax.config.jax_persistent_cache_enable_xla_caches == "none"
