"""Spread the shared blocks of one script to the others, and stamp every script as released.

    python tools/copy_blocks.py reppo_minatar_jax.py

A script imports nothing from this repository, so scripts share code by holding copies of it. This is for contributors:
on a stamped script an edit no longer counts as one, so do not run it on an experiment of your own.
"""

import ast
import re
import sys
import tomllib
from functools import cache
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS: list[str] = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["py-modules"]

# Every script whose name matches a pattern has each of these blocks, with the same text. A block is a function, a class
# or a constant with the comments above it. "first..last" is everything from one block to another.
SHARED = {
    ".": "number Whole",
    "bandits|landscapes": "writable_folder..save_study",
    "bandits|atari|gymnasium|_jax": "Count Positive NonNegative",
    "atari|gymnasium|_jax": "SmallCount LargeCount Steps Fraction SCRIPT..conclude",
    "atari|gymnasium": "lambda_returns ppo_loss..explained_variance orthogonal env_seeds..episode_metrics learning_rate"
    " Evaluation..eval_action WEIGHTS_FILE..check_parent",
    "reppo_(atari|gymnasium)": "expected_improvement",
    "atari": "Rollout Samples FirstLayer..main",
    "_jax": "at_action Evaluation..evaluation_key train WEIGHTS_FILE..train_runs",
    "minatar|craftax": "lambda_returns explained_variance learning_rate..iteration_of train_epochs",
    "(reppo|rnd)_.*_jax": "Samples ppo_loss fast_dtype eval_action",
    "reppo_.*_jax": "expected_improvement..remax_advantage make_samples loss_fn make_network..forward State..init"
    " make_optimizer update main",
    "rnd_": "novelty..predictor_loss make_samples loss_fn make_network..forward State make_optimizer main",
    "minatar": "Game windows Games..episode_metrics eval_step..record_video",
    "(reppo|rnd)_minatar": "conv_relu_pool..trunk_and_heads",
    "craftax": "Obs WIDTH..separate_mlps Game..episode_metrics eval_step..record_video",
}


def scripts_matching(pattern: str, root: Path) -> list[Path]:
    return [root / f"{script}.py" for script in SCRIPTS if re.search(pattern, script)]


@cache
def find_spans(text: str) -> dict[str, slice]:
    """The lines of each top-level function, class and constant."""
    lines = text.splitlines()
    spans = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
            while lines[start - 1].startswith("#"):
                start -= 1
            spans[name] = slice(start, node.end_lineno)
    return spans


def find_lines(path: Path, block: str) -> tuple[list[str], slice]:
    """A script's lines, and which of them are the block."""
    text = path.read_text("utf-8")
    spans = find_spans(text)
    names = block.split("..")
    if missing := [name for name in names if name not in spans]:
        sys.exit(f"{path.name} has no {missing[0]}. Rename it in each script that shares it, and in SHARED.")
    return text.splitlines(keepends=True), slice(spans[names[0]].start, spans[names[-1]].stop)


def read_block(path: Path, block: str) -> str:
    lines, span = find_lines(path, block)
    return "".join(lines[span])


def spread(source: Path) -> None:
    for pattern, blocks in SHARED.items():
        family = scripts_matching(pattern, source.parent)
        if source not in family:
            continue
        for block in blocks.split():
            text = read_block(source, block)
            for path in family:
                lines, span = find_lines(path, block)
                if "".join(lines[span]) != text:
                    lines[span] = [text]
                    path.write_text("".join(lines), "utf-8")
                    print(f"Updated {block} in {path.name}")


def stamp(root: Path) -> None:
    sys.path.insert(0, str(root))
    fingerprint = import_module("reppo_gymnasium").fingerprint  # every training script has the same one
    for path in scripts_matching("atari|gymnasium|_jax", root):
        text = path.read_text("utf-8")
        path.write_text(re.sub(r'(?m)^RELEASED_CODE = "\w+"', f'RELEASED_CODE = "{fingerprint(path)}"', text), "utf-8")


def main(words: list[str]) -> None:
    if len(words) != 1 or Path(words[0]).stem not in SCRIPTS:
        sys.exit(__doc__)
    spread(ROOT / f"{Path(words[0]).stem}.py")
    stamp(ROOT)


if __name__ == "__main__":
    main(sys.argv[1:])
