import json
import os
import re
import subprocess
import sys
from pathlib import Path

import splitserve_kernels

HOPPER_SHARED_BYTES = 227 * 1024
MAX_STACK_BYTES = 4096  # for which an H100's driver takes 1 GiB of its memory


def test_every_kernel_compiles_for_sm_90_and_fits_its_shared_memory():
    script = Path(__file__).parents[1] / "support/compile_for_hopper.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]

    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    sources = "".join(path.read_text() for path in Path(splitserve_kernels.__file__).parent.glob("*.py"))
    assert {name for name, *_ in kernels} == set(re.findall(r"^ +(_\w+)\[(?:\(|grid\])", sources, re.MULTILINE))
    for name, cubin_bytes, shared_bytes, stack_bytes, overwrites_operands in kernels:
        assert not overwrites_operands, f"{name} needs finish_products"
        assert cubin_bytes > 0, name
        assert shared_bytes <= HOPPER_SHARED_BYTES, name
        assert name not in ("_prefill_attention", "_tree_attention") or stack_bytes <= MAX_STACK_BYTES, name
