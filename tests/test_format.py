"""What users have stored must keep opening. `format_1.json` records the folder names and array layouts of format 1."""

import hashlib
import importlib
import json
from dataclasses import asdict

import jax
import pytest
from helpers import ROOT, TINY, parse


def stored_form(script):
    module, args = importlib.import_module(script), parse(script)
    if script.endswith("_jax"):
        flags, state = module.variants(args)[0], jax.eval_shape(lambda: module.init(*[1] * len(module.SWEPT), args))
        arrays = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    else:
        flags = {"algo": "reppo", **asdict(args)}
        arrays = (module.Agent(4) if "atari" in script else module.Agent(4, 2)).state_dict()
    layout = json.dumps({name: list(x.shape) for name, x in arrays.items()}, sort_keys=True)
    folder = module.run_folder({"script": script, **flags}).name
    return {"folder": folder, "arrays": hashlib.sha256(layout.encode()).hexdigest()[:16]}


@pytest.mark.parametrize("script", TINY)
def test_folder_name_and_saved_arrays_are_those_of_format_1(script):
    assert stored_form(script) == json.loads((ROOT / "tests/format_1.json").read_text())[script]
