"""One engine's part of `compare.py`. It runs under that engine's own Python, and writes its figures as JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# Only the workloads are taken from the checkout, and they need nothing but the standard library.
sys.path.append(str(Path(__file__).parents[1] / "runtime"))

from splitserve.bench.workloads import WORKLOADS, EngineTarget, measure


def start_splitserve(model_path: str) -> tuple[Any, str]:
    import splitserve

    return splitserve.Engine(model_path=model_path, skip_tokenizer_init=True), splitserve.__version__


def start_sglang(model_path: str) -> tuple[Any, str]:
    # Keep it on loopback: by default it probes for an outside address, and its rendezvous listens on all of them.
    os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/rendezvous"
    import sglang

    return sglang.Engine(model_path=model_path, skip_tokenizer_init=True), sglang.__version__


ENGINES = {"splitserve": start_splitserve, "sglang": start_sglang}


def main(name: str, model_path: str, repeats: str, started_at: str, output: str) -> None:
    engine, version = ENGINES[name](model_path)
    try:
        target = EngineTarget(engine, {"temperature": 0})
        target.generate([[1] * 16], [1])
        figures = {"version": version, "first_token_s": time.time() - float(started_at)}
        figures["pool_tokens"] = engine.get_server_info()["max_total_num_tokens"]
        print(name, figures, file=sys.stderr, flush=True)
        for title, workload in WORKLOADS.items():
            figures[title] = vars(measure(workload, target, int(repeats)))
            print(name, title, figures[title], file=sys.stderr, flush=True)
        Path(output).write_text(json.dumps(figures))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
