"""What the cluster's administrator decides, through the operator chart's values."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from splitserve.version import __version__

Accelerator = Literal["gpu", "cpu"]


@dataclass(frozen=True)
class Settings:
    runtime_image: str = f"localhost/splitserve:{__version__}"
    accelerator: Accelerator = "gpu"
    allowed_host_paths: tuple[str, ...] = ()

    def allows_host_path(self, path: str) -> bool:
        wanted = PurePosixPath(path)
        return ".." not in wanted.parts and any(wanted.is_relative_to(root) for root in self.allowed_host_paths)
