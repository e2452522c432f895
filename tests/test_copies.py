"""Scripts share code by copying it. These tests keep the copies identical, and the scripts standalone."""

import ast
import re
import sys
import tomllib

import pytest
from helpers import ROOT

SCRIPTS = {path.stem: path.read_text() for path in sorted(ROOT.glob("*.py"))}


def blocks(text):
    """Each top-level function, class and constant, by name, with its comments."""
    lines, found = text.splitlines(), {}
    for node in ast.parse(text).body:
        start = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            found[name] = "\n".join(lines[start - 1 : node.end_lineno])
    return found


# Among the scripts that match a pattern, blocks of the same name have the same text.
SHARED = {
    ".": "number Count Whole Positive NonNegative Fraction run_folder Run evaluation_due writable_folder",
    "atari|gymnasium|minatar|craftax": "check_sizes",
    "atari|gymnasium": "orthogonal expected_improvement remax_advantage lambda_returns LOSSES loss_fn"
    " env_seeds serialize",
    "reppo_(atari|gymnasium)": "fill_targets",
    "atari": "Rollout State patches act graphed make_envs Pool make_pools adam_tensors init rollout update evaluate"
    " save_checkpoint load_checkpoint keep_freed_memory train",
    "_jax": "pick save_checkpoint load_checkpoint restore over_runs gpu_bytes one_run train train_all",
    "minatar|craftax": "Games fast_dtype expected_improvement remax_advantage lambda_returns ppo_loss learning_rate"
    " descend novelty main",
    "(reppo|rnd)_.*_jax": "make_optimizer",
    "reppo_.*_jax": "Transition State targets loss_fn make_network update variants SWEPT",
    "rnd_": "Transition State targets loss_fn make_network variants",
    "minatar": "Game windows conv_relu_pool Head trunk_and_heads make_env new_games step_games play_step evaluate film",
    "craftax": "Game GAMES Obs pack unpack towers make_env new_games observe step_games restart outcomes describe"
    " play_step evaluate film",
}


@pytest.mark.parametrize("pattern", SHARED)
def test_shared_blocks_are_identical(pattern):
    scripts = {script: blocks(text) for script, text in SCRIPTS.items() if re.search(pattern, script)}
    for name in SHARED[pattern].split():
        (first, text), *others = ((script, found[name]) for script, found in scripts.items() if name in found)
        assert others, f"only {first} has {name}"
        for script, other in others:
            assert other == text, f"{name} differs between {first} and {script}"


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_stands_alone_and_reads_each_flag(script):
    text = SCRIPTS[script]
    nodes = list(ast.walk(ast.parse(text)))
    imported = {alias.name.split(".")[0] for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module.split(".")[0] for node in nodes if isinstance(node, ast.ImportFrom)}
    assert not imported & SCRIPTS.keys() and not {"torch", "jax"} <= imported
    inline, required = re.search("^# dependencies = (.*)", text, re.M)[1], (ROOT / "requirements.txt").read_text()
    for library in imported - sys.stdlib_module_names:
        assert f'"{library}' in inline or library == "numpy"  # which each framework brings
        assert re.search(f"^{library}", required, re.M)
    for flag in re.findall(r"^    (\w+): ", blocks(text)["Args"], re.M):
        assert re.search(rf'(args|self)\.{flag}\b|flags\["{flag}"\]', text), flag


def test_the_wheel_holds_every_script():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["setuptools"]["py-modules"] == list(SCRIPTS)
