"""Brings up a runner: loads the model, sizes the KV pool and warms up every kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from splitserve.options import ModelOptions, RunnerOptions, SchedulerOptions
from splitserve.protocol.messages import ModelInfo
from splitserve.scheduler.step import Runner
from splitserve.transfer.memory import PageMemory


@dataclass(frozen=True)
class StartedRunner:
    runner: Runner
    page_memory: PageMemory
    model: ModelInfo
    tokenizer_files: Mapping[str, Path]  # by bare file name; config.json is among them


def start_runner(model: ModelOptions, options: RunnerOptions, limits: SchedulerOptions) -> StartedRunner:
    """Raises `StartupError` if the model cannot be found, is not supported or does not fit."""
    raise NotImplementedError
