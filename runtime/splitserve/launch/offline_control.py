"""The methods of `splitserve.Engine` that stand for control routes. Each has a twin for event loops."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from splitserve.frontend.adapters import AdapterOutcome
from splitserve.frontend.errors import BadRequestError, RefusedByEngineError
from splitserve.frontend.service import Frontend
from splitserve.frontend.trainer_groups import verdict_of
from splitserve.frontend.weight_updates import Outcome, outcome_of
from splitserve.launch.background import BackgroundLoop
from splitserve.protocol.trainer import DEFAULT_GROUP

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Method = Callable[Concatenate["ControlMethods", Arguments], Result]
AsyncMethod = Method[Arguments, Coroutine[Any, Any, Result]]


def _twins(work: AsyncMethod[Arguments, Result]) -> tuple[Method[Arguments, Result], AsyncMethod[Arguments, Result]]:
    """A method that blocks, and one that any event loop may await. Both do `work` on the frontend's own loop."""

    def blocking(self: "ControlMethods", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._background.run(work(self, *args, **kwargs))

    async def awaitable(self: "ControlMethods", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await self._background.run_async(work(self, *args, **kwargs))

    for twin in (blocking, awaitable):
        functools.update_wrapper(twin, work)
    return blocking, awaitable


class ControlMethods:
    def __init__(self, frontend: Frontend, background: BackgroundLoop) -> None:
        self._frontend = frontend
        self._background = background

    async def _flush_cache(self, timeout: float = 0.0) -> bool:  # noqa: ASYNC109 (the route's own field)
        """Empty the prefix cache. False if requests are still running after `timeout` seconds."""
        try:
            await self._frontend.control.flush_cache({"timeout": timeout})
        except RefusedByEngineError:
            return False
        return True

    async def _abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        await self._frontend.control.abort({"rid": rid, "abort_all": abort_all})

    async def _pause_generation(self, mode: Literal["abort", "retract", "in_place"] = "abort") -> None:
        await self._frontend.control.pause({"mode": mode})

    async def _continue_generation(self) -> None:
        await self._frontend.control.resume()

    async def _release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        """Free the memory of `kv_cache`, of `weights`, or by default of both. Requests wait until it is resumed."""
        await self._frontend.control.release_memory({"tags": tags})

    async def _resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        await self._frontend.control.resume_memory({"tags": tags})

    async def _start_profile(
        self,
        *,
        output_dir: str | None = None,
        profile_prefix: str | None = None,
        start_step: int | None = None,
        num_steps: int | None = None,
        activities: list[str] | None = None,
        with_stack: bool | None = None,
        record_shapes: bool | None = None,
    ) -> None:
        values = {
            "output_dir": output_dir and str(output_dir),
            "profile_prefix": profile_prefix,
            "start_step": start_step,
            "num_steps": num_steps,
            "activities": activities,
            "with_stack": with_stack,
            "record_shapes": record_shapes,
        }
        await self._frontend.control.start_profile(values)

    async def _stop_profile(self) -> list[str]:
        """The paths of the traces."""
        return await self._frontend.control.stop_profile()

    async def _open_session(self, capacity_of_str_len: int, session_id: str | None = None) -> str:
        values = {"capacity_of_str_len": capacity_of_str_len, "session_id": session_id}
        return await self._frontend.sessions.open(values)

    async def _close_session(self, session_id: str) -> None:
        await self._frontend.sessions.close({"session_id": session_id})

    async def _update_weights_from_disk(
        self,
        model_path: str,
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> Outcome:
        """(success, message, the number of requests that waited). After a failure the old weights serve on."""
        values = _update_fields(load_format, abort_all_requests, weight_version) | {"model_path": str(model_path)}
        return await outcome_of(self._frontend.weights.from_disk(values))

    async def _update_weights_from_tensor(
        self,
        named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any],
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Replace some tensors, named as in a checkpoint. The cache is flushed in any case, as its KV is outdated."""
        values = _update_fields(load_format, abort_all_requests, weight_version)
        outcome = await outcome_of(self._frontend.weights.from_tensors(values, _as_safetensors(named_tensors)))
        return outcome.success, outcome.message

    async def _init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
        *,
        timeout: float | None = None,  # noqa: ASYNC109 (the route's own field)
    ) -> tuple[bool, str]:
        """Join a trainer's process group. The trainer must do its own part meanwhile."""
        values = {
            "master_address": master_address,
            "master_port": master_port,
            "rank_offset": rank_offset,
            "world_size": world_size,
            "group_name": group_name,
            "backend": backend,
            "timeout": timeout,
        }
        return await verdict_of(self._frontend.trainers.join(values))

    async def _update_weights_from_distributed(
        self,
        names: Iterable[str],
        dtypes: Iterable[object],
        shapes: Iterable[Iterable[int]],
        group_name: str = DEFAULT_GROUP,
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        abort_all_requests: bool = False,
        weight_version: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> tuple[bool, str]:
        """Replace the tensors that the trainer broadcasts meanwhile, in this order. The cache is always flushed."""
        values = _update_fields(load_format, abort_all_requests, weight_version) | {
            "names": list(names),
            "dtypes": list(map(str, dtypes)),
            "shapes": list(map(list, shapes)),
            "group_name": group_name,
            "timeout": timeout,
        }
        outcome = await outcome_of(self._frontend.trainers.update(values))
        return outcome.success, outcome.message

    async def _destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> tuple[bool, str]:
        return await verdict_of(self._frontend.trainers.leave({"group_name": group_name}))

    async def _get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The tensor's first rows, or of a vector its first values."""
        return await self._frontend.weights.read({"name": name, "truncate_size": truncate_size})

    async def _update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> None:
        await self._frontend.weights.set_version({"new_version": new_version, "abort_all_requests": abort_all_requests})

    async def _get_weight_version(self) -> str:
        return self._frontend.weights.version()

    async def _load_lora_adapter(self, lora_name: str, lora_path: str, pinned: bool = False) -> AdapterOutcome:
        values = {"lora_name": lora_name, "lora_path": str(lora_path), "pinned": pinned}
        return await self._frontend.adapters.load(values)

    async def _unload_lora_adapter(self, lora_name: str) -> AdapterOutcome:
        return await self._frontend.adapters.unload({"lora_name": lora_name})

    flush_cache, async_flush_cache = _twins(_flush_cache)
    abort_request, async_abort_request = _twins(_abort_request)
    pause_generation, async_pause_generation = _twins(_pause_generation)
    continue_generation, async_continue_generation = _twins(_continue_generation)
    release_memory_occupation, async_release_memory_occupation = _twins(_release_memory_occupation)
    resume_memory_occupation, async_resume_memory_occupation = _twins(_resume_memory_occupation)
    start_profile, async_start_profile = _twins(_start_profile)
    stop_profile, async_stop_profile = _twins(_stop_profile)
    open_session, async_open_session = _twins(_open_session)
    close_session, async_close_session = _twins(_close_session)
    update_weights_from_disk, async_update_weights_from_disk = _twins(_update_weights_from_disk)
    update_weights_from_tensor, async_update_weights_from_tensor = _twins(_update_weights_from_tensor)
    init_weights_update_group, async_init_weights_update_group = _twins(_init_weights_update_group)
    update_weights_from_distributed, async_update_weights_from_distributed = _twins(_update_weights_from_distributed)
    destroy_weights_update_group, async_destroy_weights_update_group = _twins(_destroy_weights_update_group)
    get_weights_by_name, async_get_weights_by_name = _twins(_get_weights_by_name)
    update_weight_version, async_update_weight_version = _twins(_update_weight_version)
    get_weight_version, async_get_weight_version = _twins(_get_weight_version)
    load_lora_adapter, async_load_lora_adapter = _twins(_load_lora_adapter)
    unload_lora_adapter, async_unload_lora_adapter = _twins(_unload_lora_adapter)


def _update_fields(load_format: str | None, abort_all_requests: bool, weight_version: str | None) -> dict[str, Any]:
    return {"load_format": load_format, "abort_all_requests": abort_all_requests, "weight_version": weight_version}


async def _as_safetensors(named_tensors: Iterable[tuple[str, Any]] | Mapping[str, Any]) -> AsyncIterator[bytes]:
    def save() -> bytes:
        import safetensors.torch  # the caller has tensors, so it has imported torch already
        import torch

        tensors = dict(named_tensors)
        if others := [name for name, each in tensors.items() if not isinstance(each, torch.Tensor)]:
            raise BadRequestError("named_tensors", f"{others[0]!r} is not a torch tensor")
        # Copies, because the format has no place for tensors that share memory, as tied ones do.
        copies = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}
        return safetensors.torch.save(copies)

    yield await asyncio.to_thread(save)
