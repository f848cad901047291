"""What the cluster's administrator decides, through the operator chart's values."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Literal

from splitserve.errors import StartupError
from splitserve.version import __version__

Accelerator = Literal["gpu", "cpu"]
PRIVILEGES = "host-network, rdma, service-account=NAMESPACE/NAME, gateway=NAMESPACE/NAME"


@dataclass(frozen=True)
class Settings:
    runtime_image: str = f"localhost/splitserve:{__version__}"
    accelerator: Accelerator = "gpu"
    allowed_host_paths: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()  # each is one of PRIVILEGES, with * for any text

    def __post_init__(self) -> None:
        for privilege in self.allowed:
            if not re.fullmatch("host-network|rdma|(service-account|gateway)=.+/.+", privilege):
                raise StartupError(f"--allow: {privilege!r} is not one of {PRIVILEGES}")

    def allows(self, privilege: str) -> bool:
        return any(fnmatchcase(privilege, pattern) for pattern in self.allowed)

    def allows_host_path(self, path: str) -> bool:
        wanted = PurePosixPath(path)
        return ".." not in wanted.parts and any(wanted.is_relative_to(root) for root in self.allowed_host_paths)
