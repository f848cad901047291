"""Models on the Hugging Face hub, or on the mirror that HF_ENDPOINT names."""

import contextlib
import errno
import fcntl
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from splitserve.errors import StartupError
from splitserve.loading.snapshot import UnreachableError
from splitserve.loading.trust import explain_distrust, trusting_private_cas
from splitserve.progress import Stage

COMMIT = re.compile(r"[0-9a-f]{40}")
MAX_PARALLEL_FILES = 8
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)


def split_file_name(name: str) -> tuple[str, str | None]:
    """The repository, and the GGUF file in it that `acme/chat/file.gguf` names."""
    owner, _, rest = name.partition("/")
    repository, _, file_name = rest.partition("/")
    return (f"{owner}/{repository}", file_name) if file_name.endswith(".gguf") else (name, None)


def _bars_that_feed(progress: Stage, num_files: int) -> Any:
    """The hub's client makes a bar for each file as it starts on it. Until then, a file counts as an average one."""
    sizes: list[int] = []

    class Bar(tqdm):
        def __init__(self, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__(total=total, disable=True)  # type: ignore[no-untyped-call]
            sizes.append(total or 0)
            progress.total = sum(sizes) * max(num_files, len(sizes)) // len(sizes)
            progress.advance(initial)

        def update(self, n: int = 1) -> None:
            progress.advance(n)

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without these two, Xet would make a second bar for the same bytes."""

        set_transfer_postfix_str = update_transfer

    return Bar


class HubRepository:
    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name = name
        self.ref = revision or "main"
        if {"", ".", ".."} & set(self.ref.split("/")):
            raise StartupError(f"{self.ref!r} is not the name of a branch, a tag or a commit")
        self.pinned_version = self.ref if COMMIT.fullmatch(self.ref) else None
        cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()
        self.root = cache / f"models--{name.replace('/', '--')}"

    def list_files(self) -> tuple[str, list[str]]:
        # `snapshot_download` asks the same with no deadline.
        with self._asking():
            info = huggingface_hub.model_info(self.name, revision=self.ref, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if info.sha is None or not COMMIT.fullmatch(info.sha) or info.siblings is None:
            raise UnreachableError(f"{constants.ENDPOINT} names no commit and files for {self.name}; check HF_ENDPOINT")
        return info.sha, [file.rfilename for file in info.siblings]

    def download(self, version: str, folder: Path, file_names: Sequence[str], progress: Stage) -> None:
        download = partial(huggingface_hub.hf_hub_download, self.name, revision=version, cache_dir=self.root.parent)
        with self._asking(), ThreadPoolExecutor(MAX_PARALLEL_FILES) as threads:
            list(threads.map(partial(download, tqdm_class=_bars_that_feed(progress, len(file_names))), file_names))

    def remove_drafts(self) -> None:
        for draft in self.root.glob("blobs/*.*.incomplete"):
            # Other programs take only the lock that the hub's client has for each file.
            lock = self.root.parent / ".locks" / self.root.name / f"{draft.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), lock.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        with trusting_private_cas("SSL_CERT_FILE"):
            huggingface_hub.close_session()  # a session reads that variable as it opens
            try:
                yield
            except Exception as error:  # the hub's client lets its HTTP library's errors through, and has changed it
                if isinstance(error, OSError) and error.errno in DISK_ERRORS:
                    raise
                raise self._explain(error) from None

    def _explain(self, error: Exception) -> StartupError:
        match error:
            case errors.HFValidationError():
                return StartupError(f"{self.name} is neither a folder nor a valid name for a hub repository")
            case errors.GatedRepoError():
                return StartupError(f"{self.name} is gated; accept its terms on the hub and set HF_TOKEN")
            case errors.RevisionNotFoundError():
                return StartupError(f"{self.name} has no revision {self.ref!r}")
            case errors.RepositoryNotFoundError():
                return StartupError(f"{self.name} is neither a folder nor on the hub; a private one needs HF_TOKEN")
            case errors.HfHubHTTPError() if error.response.status_code == 401:
                return StartupError(f"the hub refuses HF_TOKEN for {self.name}")
            case errors.OfflineModeIsEnabled():
                cause = "HF_HUB_OFFLINE is set"
            case _:
                text = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
                cause = explain_distrust(f"{constants.ENDPOINT}: {text}")
        return UnreachableError(f"cannot download {self.name} from the hub: {cause}")
