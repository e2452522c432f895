import gc
import os
import shutil
import tarfile
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import helpers
import pytest

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SDL_VIDEODRIVER": "dummy"}
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "IMAGEIO_FFMPEG_NO_PREVENT_SIGINT": "1"}
gc.set_threshold(100_000)  # with torch and JAX both loaded, each full collection is slow


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Set up the environment that all test processes inherit, and use several of them where pytest-xdist allows."""
    if hasattr(config, "workerinput"):
        return (yield)
    if config.option.markexpr != "gpu":
        os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tiny runs spend their time compiling
        os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each process has one core
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"  # for the tests that are `optimised`
        # These save a third of the compiling, and later versions refuse the first.
        if version("jax").startswith("0.10."):
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    if config.pluginmanager.hasplugin("xdist") and config.option.numprocesses is None and not config.option.usepdb:
        config.option.numprocesses = min(4, os.cpu_count())
        config.option.dist = "worksteal"  # keeps a script's tests together, so that they share its programs
    cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
    try:
        return (yield)
    finally:
        shutil.rmtree(cache)


@pytest.fixture(autouse=True)
def unload_programs():
    """Each compiled program holds thousands of memory mappings, and XLA crashes at Linux's limit of 65,530."""
    started = time.monotonic()
    yield
    may_have_compiled = time.monotonic() - started > 0.3  # counting the mappings is slow
    if may_have_compiled and Path("/proc/self/maps").read_text().count("\n") > 30_000:
        import jax

        helpers.COMPILED.clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimised():
    """For a test that computes for longer than it compiles."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def format_1(tmp_path_factory):
    """The stored runs of tests/data. Copy what you change."""
    folder = tmp_path_factory.mktemp("format_1")
    with tarfile.open(helpers.ROOT / "tests/data/format_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
