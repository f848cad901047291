"""Records some steps with the device's profiler, and writes their trace."""

import logging
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from splitserve.engine.desk import Desk
from splitserve.protocol.calls import RefusedError, StartProfile, StopProfile
from splitserve.protocol.info import EngineInfo
from splitserve.scheduler.step import Capacity, PendingStep, Runner, StepPlan

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "SGLANG_TORCH_PROFILER_DIR"
TRACE_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


class Profiler(Protocol):
    """Used on the loop's thread alone. Each method raises `RefusedError` if it fails."""

    def check(self, settings: StartProfile) -> None: ...

    def start(self, settings: StartProfile) -> None: ...

    def stop(self, path: Path) -> None: ...


@dataclass
class Profile:
    settings: StartProfile
    path: Path
    num_steps: int = 0  # submitted since the call, the skipped ones included
    is_recording: bool = False


class ProfiledRunner:
    def __init__(self, runner: Runner, profiler: Profiler, info: EngineInfo, desk: Desk) -> None:
        self._runner = runner
        self._profiler = profiler
        self._suffix = f"-{info.role}-DP-{info.dp_rank}-{info.engine_id[:8]}.trace.json.gz"
        self._profile: Profile | None = None
        self._outcome: Path | RefusedError | None = None  # of the last profile, until a `StopProfile` has asked
        desk.handle(StartProfile, lambda call, _: desk.on_loop(lambda: self._begin(call)))
        desk.handle(StopProfile, lambda call, _: desk.on_loop(self._collect))

    @property
    def capacity(self) -> Capacity:
        return self._runner.capacity

    def submit(self, plan: StepPlan) -> PendingStep:
        step = self._runner.submit(plan)
        if self._profile is not None:
            self._profile.num_steps += 1
            self._advance(self._profile)
        return step

    def _begin(self, settings: StartProfile) -> None:
        if self._profile is not None:
            raise RefusedError("a profile is under way; stop it first")
        if not TRACE_NAME.fullmatch(settings.name):
            raise RefusedError("a trace's name has only letters, digits, dots, dashes and underscores")
        self._profiler.check(settings)
        self._profile, self._outcome = Profile(settings, _trace_folder(settings) / (settings.name + self._suffix)), None
        self._advance(self._profile)
        if self._profile is None:
            self._collect()

    def _collect(self) -> str:
        if self._profile is not None:
            self._advance(self._profile, must_end=True)
        outcome, self._outcome = self._outcome, None
        if not isinstance(outcome, Path):
            raise outcome or RefusedError("no profile is under way")
        return str(outcome)

    def _advance(self, profile: Profile, *, must_end: bool = False) -> None:
        num_recorded_steps = profile.num_steps - profile.settings.num_skipped_steps
        try:
            if must_end and not profile.is_recording:
                raise RefusedError("the profile had not reached its start_step, so there is no trace")
            if must_end or num_recorded_steps >= profile.settings.num_steps:
                self._profiler.stop(profile.path)
                logger.info("Wrote a trace of %d steps to %s", num_recorded_steps, profile.path)
                self._profile, self._outcome = None, profile.path
            elif num_recorded_steps == 0:
                self._profiler.start(profile.settings)
                profile.is_recording = True
        except RefusedError as error:
            logger.warning("The profile has failed: %s", error)
            self._profile, self._outcome = None, error


def _trace_folder(settings: StartProfile) -> Path:
    folder = settings.output_dir or os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()
    try:
        path = Path(folder).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, ValueError, RuntimeError) as error:
        raise RefusedError(f"output_dir: cannot write to {folder!r}: {error}") from None
    return path
