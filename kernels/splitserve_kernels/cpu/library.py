"""Compiles the C files for this very CPU. That takes about a second, so no cache can carry them to another one."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from torch import Tensor

# GCC, because its OpenMP is torch's too. A second pool of threads would spin against the first.
# With traps in mind, it would vectorize no loop that compares floats.
COMMAND = ("gcc", "-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")


class BuildError(Exception):
    pass


@functools.cache
def load_library() -> ctypes.CDLL:
    sources = sorted(Path(__file__).parent.glob("*.c"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/kernels.so"
            subprocess.run([*COMMAND, *sources, "-lm", "-o", path], check=True, capture_output=True, text=True)
            return ctypes.CDLL(path)
    except subprocess.CalledProcessError as error:
        raise BuildError(error.stderr.strip()) from None
    except OSError as error:
        raise BuildError(str(error)) from None


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        raise ValueError(f"a C kernel needs contiguous tensors, and one has the strides {tensor.stride()}")
    return tensor.data_ptr()
