"""A hub and a bucket that tests use alike, and real processes that fetch from them."""

import contextlib
import hashlib
import json
import os
import random
import subprocess
import sys

import fake_hub
from metered_proxy import MeteredProxy
from servers import PATIENCE_S

SHARDS = ("model-1.safetensors", "model-2.safetensors")
SHARD_BYTES = 3_000_000
MODEL_BYTES = len(SHARDS) * SHARD_BYTES

# A worker's fetch, without the seconds that torch takes. It prints the digests of the files that it would load.
FETCH = """
import gc, hashlib, json, logging, sys
gc.disable()
from splitserve.errors import StartupError
from splitserve.loading.gguf.source import open_model
logging.basicConfig(stream=sys.stdout)
logging.getLogger("splitserve").setLevel("INFO")
name, revision, download_dir = json.loads(sys.argv[1])
if name.startswith("s3:"):
    from splitserve.loading import s3
    s3.PART_BYTES = 1 << 20
exec(sys.argv[2])
try:
    source = open_model(name, revision, download_dir)
    exec(sys.argv[3])
    files = [*source.tokenizer_files().values(), *source.weight_files()]
except StartupError as error:
    sys.exit(f"refused: {error}")
print(json.dumps({path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}))
"""


def write_version(folder, seed):
    """Files in a model's shape, with some that a worker does not need. Returns the digests of the others."""
    folder.mkdir(parents=True)
    needed = {name: random.Random(f"{name}{seed}").randbytes(SHARD_BYTES) for name in SHARDS}
    needed |= {"config.json": json.dumps({"seed": seed}).encode(), "tokenizer.json": b"{}", "merges.txt": b""}
    index = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
    others = dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors"], bytes(SHARD_BYTES))
    for name, content in (needed | others | {"model.safetensors.index.json": index}).items():
        (folder / name).write_bytes(content)
    return {name: hashlib.sha256(content).hexdigest() for name, content in needed.items()}


def clean_environment():
    foreign = ("HF_", "AWS_", "XDG_", "SPLITSERVE_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Origin:
    """Its clients share one home, as the pods of a service with a cache claim do."""

    def __init__(self, folder, port):
        self.folder, self.home, self.proxy = folder, folder / "home", MeteredProxy(port)
        self.environment = clean_environment() | {"HOME": str(self.home)}
        self._stack = contextlib.ExitStack()

    def publish_version(self, seed):
        digests = write_version(self.folder / f"version-{seed}", seed)
        self.publish(self.folder / f"version-{seed}")
        return digests

    def start(self, name=None, revision=None, download_dir=None, before="", between="", wrapper=(), **variables):
        """The code `before` runs first, and `between` after the small files. None unsets a variable."""
        arguments = json.dumps([name or self.name, revision, download_dir], default=str)
        environment = {key: value for key, value in (self.environment | variables).items() if value is not None}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [*wrapper, sys.executable, "-u", "-c", FETCH, arguments, before, between]
        process = self._stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        self._stack.callback(process.kill)
        return process

    def fetch(self, **settings):
        return digests_from(self.start(**settings))

    def refusal(self, **settings):
        return refusal_from(self.start(**settings))

    def cached_bytes(self):
        return sum(path.lstat().st_size for path in self.home.rglob("*") if not path.is_dir())

    def close(self):
        self._stack.close()
        self.proxy.close()


class HubOrigin(Origin):
    name = "acme/chat"

    def __init__(self, folder, hub):
        super().__init__(folder, hub.server_port)
        self.hub = hub
        self.environment["HF_ENDPOINT"] = self.proxy.url

    def publish(self, folder, branch="main"):
        self.commit = fake_hub.publish(self.hub.root, self.name, folder, branch)


class BucketOrigin(Origin):
    def __init__(self, folder, server):
        super().__init__(folder, server.port)
        self.server, self.name = server, f"s3://models/{folder.name}"
        self.environment |= server.environment | {"AWS_ENDPOINT_URL": self.proxy.url}

    def publish(self, folder):
        self.server.upload(folder, self.name)


def digests_from(process):
    output, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def refusal_from(process):
    _, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 1
    assert "Traceback" not in errors, errors
    assert errors.splitlines()[-1].startswith("refused: "), errors
    return errors.splitlines()[-1].removeprefix("refused: ")


def wait_for_line(process, text):
    assert any(text in line for line in iter(process.stdout.readline, "")), process.stderr.read()
