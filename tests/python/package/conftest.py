import ctypes
import gc
import os

import pytest
from hypothesis import settings

# The simulator is no driver for JAX's runtime.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=400
)
settings.load_profile("seeded")


@pytest.fixture
def cuda():
    """The simulated driver, with the first device's context current."""
    from producer import Driver

    try:
        library = ctypes.CDLL("libcuda.so")
    except OSError:
        library = None
    if not hasattr(library, "cudaSimCounter"):
        pytest.skip("needs the simulator: run under tests/cuda-sim/run")
    driver = Driver(library)
    yield driver
    library.cudaSimSet(b"fail=none")
    gc.collect()
