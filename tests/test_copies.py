"""Scripts share code by copying it. These tests keep the copies identical, and the scripts standalone."""

import ast
import re
import shutil
import subprocess
import sys

import copy_blocks
import pytest
from copy_blocks import SCRIPTS, SHARED, read_block, scripts_matching
from helpers import ROOT, TINY

ADVICE = "Run `python tools/copy_blocks.py` on the script that you changed."


@pytest.mark.parametrize("pattern", SHARED)
def test_shared_blocks_are_identical(pattern):
    first, *others = scripts_matching(pattern, ROOT)
    assert others
    for block in SHARED[pattern].split():
        text = read_block(first, block)
        for other in others:
            assert read_block(other, block) == text, f"{block} differs between {first.name} and {other.name}. {ADVICE}"


@pytest.mark.parametrize("script", TINY)
def test_the_stamp_is_that_of_the_text(script):
    assert __import__(script).script_code() == "released", ADVICE


@pytest.fixture
def clone(tmp_path):
    for name in "pyproject.toml", *(f"{script}.py" for script in SCRIPTS):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    return tmp_path


def test_the_command_spreads_an_edit_and_stamps_only_the_released_scripts(clone):
    source = clone / "reppo_minatar_jax.py"
    source.write_text(source.read_text().replace("MAX_BATCH_OF_RUNS = 64", "MAX_BATCH_OF_RUNS = 65"))
    shutil.copy(source, clone / "my_fork_jax.py")
    before = {path.name: path.read_text() for path in clone.glob("*.py")}
    subprocess.run([sys.executable, "tools/copy_blocks.py", source.name], cwd=clone, check=True)
    for name, old in before.items():
        changed = set((clone / name).read_text().splitlines()) - set(old.splitlines())
        spread = name.endswith("_jax.py") and name != "my_fork_jax.py"
        expected = {"RELEASED_CODE"} | ({"MAX_BATCH_OF_RUNS"} if name != source.name else set()) if spread else set()
        assert {line.split()[0] for line in changed} == expected


def test_a_renamed_block_is_an_error(clone):
    path = clone / "pqn_minatar_jax.py"
    path.write_text(path.read_text().replace("def lambda_returns", "def my_returns"))
    with pytest.raises(SystemExit, match="pqn_minatar_jax.py has no lambda_returns"):
        copy_blocks.spread(clone / "reppo_minatar_jax.py")


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_stands_alone_and_reads_each_flag(script):
    text = (ROOT / f"{script}.py").read_text()
    nodes = list(ast.walk(ast.parse(text)))
    imported = {alias.name.split(".")[0] for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module.split(".")[0] for node in nodes if isinstance(node, ast.ImportFrom)}
    assert not imported & set(SCRIPTS) and not {"torch", "jax"} <= imported
    inline, required = re.search(r"# /// script(.*?)# ///", text, re.S)[1], (ROOT / "requirements.txt").read_text()
    for library in imported - sys.stdlib_module_names:
        assert f'"{library}' in inline
        assert re.search(f"^{library}", required, re.M)
    for flag in re.findall(r"^    (\w+): ", read_block(ROOT / f"{script}.py", "Args"), re.M):
        assert re.search(rf'(args|self)\.{flag}\b|flags\["{flag}"\]', text), flag


def test_the_wheel_holds_every_script_in_the_readme():
    assert set(SCRIPTS) == set(re.findall(r"(?m)(?:^\| |, )`(\w+)\.py`", (ROOT / "README.md").read_text()))
