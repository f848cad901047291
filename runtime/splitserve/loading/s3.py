"""Models under a path of an S3 bucket.

A bucket has no commits, so a version is a hash of the listing, and each read insists on the listed ETag.
"""

import contextlib
import itertools
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
import botocore
import platformdirs
from botocore import exceptions
from botocore.config import Config

from splitserve.errors import StartupError
from splitserve.loading.fingerprint import fingerprint
from splitserve.loading.snapshot import UnreachableError
from splitserve.loading.trust import explain_distrust, trusting_private_cas
from splitserve.progress import Stage

CACHE_FOLDER = "s3-v1"
PART_BYTES = 32 << 20
BLOCK_BYTES = 1 << 20
MAX_PARALLEL_PARTS = 16
MODULE_FOLDER = re.compile(r"\d+_(Pooling|Dense)/")  # of sentence-transformers; no other folder is read
MAX_OBJECTS = 10_000
MAX_ATTEMPTS = 3
CONNECT_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 30.0
BROKEN_BODY = (exceptions.ResponseStreamingError, exceptions.ReadTimeoutError, exceptions.IncompleteReadError)


@dataclass(frozen=True)
class _Object:
    key: str
    etag: str
    size: int

    @property
    def identity(self) -> str:
        return fingerprint([self.key, self.etag, str(self.size)])


class BucketPath:
    ref = "latest"
    pinned_version: str | None = None

    def __init__(self, uri: str, download_dir: str | None) -> None:
        self.name = uri
        self._bucket, _, path = uri.removeprefix("s3://").partition("/")
        self._prefix = f"{path.strip('/')}/".lstrip("/")
        self._objects: dict[str, _Object] = {}
        self._endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or "AWS"
        cache = Path(download_dir).expanduser() if download_dir else platformdirs.user_cache_path("splitserve")
        place = fingerprint([self._endpoint.rstrip("/"), self._bucket, self._prefix])
        self.root = cache.resolve() / CACHE_FOLDER / f"{self._bucket}--{place}"

    def list_files(self) -> tuple[str, list[str]]:
        with self._client() as client:
            self._objects = self._list(client)
        if not self._objects:
            raise StartupError(f"there are no files directly under {self.name}; give the path that holds config.json")
        return fingerprint(sorted(each.identity for each in self._objects.values())), sorted(self._objects)

    def download(self, version: str, folder: Path, file_names: Sequence[str], progress: Stage) -> None:
        """Versions share the objects that did not change between them."""
        stored = {name: self.root / "objects" / self._objects[name].identity for name in file_names}
        (self.root / "objects").mkdir(exist_ok=True)
        progress.total = sum(self._objects[name].size for name in file_names if not stored[name].exists())
        with self._client() as client:
            for name in file_names:
                if not stored[name].exists():
                    self._download(client, self._objects[name], stored[name], progress)
            # An upload that was under way at the first listing has left old files beside new ones.
            now = self._list(client)
            in_use = [*file_names, *(path.name for path in folder.iterdir())]
            if any(now.get(name) != self._objects.get(name) for name in in_use):
                raise self._changed()
        for name in file_names:
            with contextlib.suppress(FileExistsError):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).symlink_to(os.path.relpath(stored[name], (folder / name).parent))

    def remove_drafts(self) -> None:
        for draft in self.root.glob("objects/*.draft"):
            draft.unlink(missing_ok=True)

    def _list(self, client: Any) -> dict[str, _Object]:
        entries = list(itertools.islice(self._entries(client, self._prefix), MAX_OBJECTS + 1))
        if len(entries) > MAX_OBJECTS:
            raise StartupError(f"{self.name} holds over {MAX_OBJECTS} files; give the model a path of its own")
        objects = (_Object(entry["Key"], entry["ETag"], entry["Size"]) for entry in entries)
        return {each.key.removeprefix(self._prefix): each for each in objects if each.key != self._prefix}

    def _entries(self, client: Any, prefix: str) -> Iterator[dict[str, Any]]:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
            yield from page.get("Contents", ())
            for folder in (each["Prefix"] for each in page.get("CommonPrefixes", ())):
                if MODULE_FOLDER.fullmatch(folder.removeprefix(self._prefix)):
                    yield from self._entries(client, folder)

    def _download(self, client: Any, source: _Object, target: Path, progress: Stage) -> None:
        draft = target.with_name(f"{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as file, ThreadPoolExecutor(MAX_PARALLEL_PARTS) as threads:
                starts = range(0, source.size, PART_BYTES)
                for num_bytes in threads.map(lambda start: self._download_part(client, source, start, draft), starts):
                    progress.advance(num_bytes)
                os.fsync(file.fileno())  # or a node that loses power could leave holes under the final name
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _download_part(self, client: Any, source: _Object, start: int, draft: Path) -> int:
        end = min(start + PART_BYTES, source.size)
        for attempts_left in reversed(range(MAX_ATTEMPTS)):  # the client retries a request, but not its body
            reply = client.get_object(
                Bucket=self._bucket, Key=source.key, IfMatch=source.etag, Range=f"bytes={start}-{end - 1}"
            )
            with contextlib.closing(reply["Body"]) as body, draft.open("r+b") as file:
                if reply["ETag"].strip('"') != source.etag.strip('"'):  # not every server heeds If-Match
                    raise self._changed()
                if reply["ContentLength"] != end - start:
                    raise StartupError(f"the S3 server {self._endpoint} does not serve ranges of {source.key}")
                file.seek(start)
                try:
                    file.writelines(body.iter_chunks(BLOCK_BYTES))
                except BROKEN_BODY:
                    if not attempts_left:
                        raise
                else:
                    break
        return end - start

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        with trusting_private_cas("AWS_CA_BUNDLE"):
            is_anonymous = False
            try:
                session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
                is_anonymous = session.get_credentials() is None
                with contextlib.closing(_connect(session, is_anonymous)) as client:
                    yield client
            except exceptions.ClientError as error:
                raise self._refusal(error.response, is_anonymous) from None
            except (exceptions.ConnectionError, exceptions.HTTPClientError, *BROKEN_BODY) as error:
                raise self._outage(explain_distrust(" ".join(str(error).split()))) from None
            except exceptions.ParamValidationError:
                raise StartupError(f"{self.name} does not have the form s3://bucket/path") from None
            except (exceptions.BotoCoreError, botocore.parsers.ResponseParserError) as error:
                raise StartupError(f"cannot read {self.name}: {' '.join(str(error).split())[:300]}") from None

    def _refusal(self, response: dict[str, Any], is_anonymous: bool) -> StartupError:
        code, status = response["Error"].get("Code"), response["ResponseMetadata"]["HTTPStatusCode"]
        if code == "NoSuchBucket":
            return StartupError(f"there is no bucket {self._bucket!r} at {self._endpoint}")
        if code == "NoSuchKey" or status in (412, 416):
            return self._changed()
        if status in (401, 403):
            remedy = "set" if is_anonymous else "check the right to list and get, and"
            return StartupError(
                f"{self._endpoint} refuses access to {self.name} ({code}); "
                f"{remedy} AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        cause = " ".join(f"it answers {status}, {response['Error'].get('Message') or code}".split())
        if status >= 500 or status == 429:
            return self._outage(cause)
        return StartupError(f"cannot read {self.name} at {self._endpoint}: {cause}; check AWS_ENDPOINT_URL, AWS_REGION")

    def _outage(self, cause: str) -> UnreachableError:
        return UnreachableError(f"cannot download {self.name} from {self._endpoint}: {cause}")

    def _changed(self) -> StartupError:
        return StartupError(f"{self.name} changed during its download; start again once the upload has finished")


def _connect(session: Any, is_anonymous: bool) -> Any:
    config = Config(
        connect_timeout=CONNECT_TIMEOUT_S,
        read_timeout=READ_TIMEOUT_S,
        retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
        max_pool_connections=MAX_PARALLEL_PARTS,
        signature_version=botocore.UNSIGNED if is_anonymous else None,
    )
    try:
        return session.client("s3", config=config)
    except ValueError as error:
        raise StartupError(f"{error}; AWS_ENDPOINT_URL must be a URL like https://host:port") from None
