import gc
import os
from pathlib import Path

import pytest

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SDL_VIDEODRIVER": "dummy"}
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": "cpu"}
os.environ["IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"] = "1"  # no fork beside JAX, which the suite imports for all


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for the suite and its subprocesses, so that each program compiles once."""
    import jax

    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("jax"))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])


@pytest.fixture(autouse=True)
def unload_programs():
    """Each compiled program holds thousands of memory mappings, and XLA crashes at Linux's limit of 65,530."""
    yield
    if Path("/proc/self/maps").read_text().count("\n") > 20_000:
        import jax

        jax.clear_caches()
        gc.collect()
