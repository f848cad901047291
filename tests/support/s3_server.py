"""A real S3 server, SeaweedFS. Its `weed` command is in conda-forge's `seaweedfs`."""

import contextlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from programs import find_program

ACCESS_KEY, SECRET_KEY = "tester", "open-sesame"
PUBLIC_BUCKET = "public"  # anyone may list and read this one
START_TIMEOUT_S = 120
PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3Server:
    """A context manager. Only S3 listens on `host`; the rest of SeaweedFS stays on loopback.

    With `certfile` and `keyfile`, it also answers at `tls_url`.
    """

    def __init__(self, folder, host="127.0.0.1", certfile=None, keyfile=None):
        self._folder = Path(folder)
        *ports, tls_port = _free_ports(len(PORT_FLAGS) + 1)
        self._flags = dict(zip(PORT_FLAGS, ports, strict=True)) | {"-s3.ip.bind": host}
        self.port = self._flags["-s3.port"]
        self.url = f"http://{host}:{self.port}"
        if certfile:
            self._flags |= {"-s3.port.https": tls_port, "-s3.cert.file": certfile, "-s3.key.file": keyfile}
            self.tls_url = f"https://{host}:{tls_port}"
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    @property
    def environment(self):
        """What a client needs, as in a model's Secret."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def upload(self, folder, uri):
        """Copy the files of `folder` to `s3://bucket/path`, and make the bucket if need be."""
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        if bucket not in [each["Name"] for each in self.client.list_buckets()["Buckets"]]:
            self.client.create_bucket(Bucket=bucket)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.client.upload_file(path, bucket, f"{prefix}/{path.relative_to(folder)}".lstrip("/"))
        return uri

    def __enter__(self):
        weed = find_program("weed")
        (self._folder / "data").mkdir(parents=True)
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [
            {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]},
            {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        flags = self._flags | {
            "-dir": "data",
            "-ip": "127.0.0.1",
            "-ip.bind": "127.0.0.1",
            "-master.peers": "none",
            "-master.telemetry": "false",
            "-master.volumeSizeLimitMB": 1024,
            "-volume.max": 100,
            "-volume.minFreeSpace": 0,
            "-filer.localSocket": "filer.sock",
            "-s3.localSocket": "s3.sock",
            "-s3.config": "s3.json",
            "-s3.port.iceberg": 0,
        }
        with (self._folder / "log").open("w") as log:
            command = [weed, "server", "-s3", *(f"{name}={value}" for name, value in flags.items())]
            environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
            self._process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        try:
            self._wait_until_it_stores()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        self.client.close()

    def _wait_until_it_stores(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                with contextlib.suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
                    self.client.create_bucket(Bucket=PUBLIC_BUCKET)
                self.client.put_object(Bucket=PUBLIC_BUCKET, Key="probe/bytes", Body=bytes(4096))
                return
            time.sleep(0.2)
        raise AssertionError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-4000:]}")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
