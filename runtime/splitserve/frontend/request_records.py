"""What logs and dumps say of a request. The format of a dump's line is public, and `DUMP_VERSION` names it."""

import time
from collections.abc import Mapping
from typing import Any

from splitserve.frontend.answer import Answer
from splitserve.frontend.chat import IMAGE_MARK, Chat
from splitserve.frontend.embeds import Embeds
from splitserve.frontend.requests import looks_ahead
from splitserve.frontend.sampling import SamplingFields
from splitserve.frontend.shaping import GRAMMAR_KINDS

Record = dict[str, Any]

DUMP_VERSION = 1
MAX_ABRIDGED_ITEMS = 2048

_DEFAULT_FIELDS = SamplingFields()


def start_record(answer: Answer, level: int) -> Record:
    """Of the first sample, for all."""
    query = answer.query
    record = {"event": "start", "rid": query.rid, "n": query.sampling.n, "stream": query.is_streaming}
    record["prompt_tokens"] = answer.num_prompt_tokens
    if level >= 1:
        record["sampling_params"] = _sampling_params(answer)
    if level >= 2:
        record |= _prompt(answer) or {"input_ids": answer.prompt_ids}
    return record


def end_record(answer: Answer, level: int) -> Record:
    record = {"event": "end", **_outcome(answer, "abort")}
    if level >= 2:
        record |= {"output_text": answer.text} if answer.has_text else {"output_ids": answer.output_ids}
    return record


def dump_record(answer: Answer, *, is_open: bool = False) -> Record:
    """It is a body for `/generate` too."""
    has_ids = not isinstance(answer.query.prompt, Embeds)
    return {
        "version": DUMP_VERSION,
        "model": answer.model.name,
        "weight_version": answer.generation.weight_version,
        "arrived_at": time.time() - (time.monotonic() - answer.arrived_at),
        **_outcome(answer, None if is_open else "abort"),
        **_prompt(answer),
        **({"num_images": len(answer.query.images)} if answer.query.images else {}),
        "input_ids": answer.prompt_ids if has_ids else None,
        "sampling_params": _sampling_params(answer),
        "custom_logit_processor": answer.query.serving.processor,
        "lora_path": answer.query.serving.adapter_name,
        "sample_index": answer.generation.request.sampling.sample_index,
        "output_text": answer.text if answer.has_text else None,
        "output_ids": list(answer.generation.output_ids) if is_open else answer.output_ids,
    }


def estimate_bytes(answer: Answer) -> int:
    """Roughly what one of its records keeps alive."""
    prompt = answer.query.prompt
    num_chars = prompt.cost_in_chars if isinstance(prompt, Chat) else len(prompt) if isinstance(prompt, str) else 0
    num_tokens = answer.num_prompt_tokens + answer.num_tokens
    return 1024 + num_chars + 48 * num_tokens + answer.generation.request.count_extra_bytes()


def abridged(value: Any) -> Any:
    """`value` with only the two ends of each long text or list."""
    half = MAX_ABRIDGED_ITEMS // 2
    if isinstance(value, str):
        return value if len(value) <= MAX_ABRIDGED_ITEMS else f"{value[:half]} ... {value[-half:]}"
    if isinstance(value, list):
        kept = value if len(value) <= MAX_ABRIDGED_ITEMS else [*value[:half], "...", *value[-half:]]
        return [abridged(item) for item in kept]
    return {key: abridged(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _outcome(answer: Answer, unfinished_reason: str | None) -> Record:
    finish = answer.finish
    return {
        "rid": answer.rid,
        "finish_reason": finish.reason if finish else unfinished_reason,
        **({"message": finish.message} if finish and finish.message else {}),
        "prompt_tokens": answer.num_prompt_tokens,
        "cached_tokens": answer.num_cached_tokens,
        "completion_tokens": answer.num_tokens,
        "e2e_latency": (answer.read_at if finish else time.monotonic()) - answer.arrived_at,
    }


def _prompt(answer: Answer) -> Record:
    """As the client gave it, unless that was as ids."""
    match prompt := answer.query.prompt:
        case str():
            return {"text": prompt}
        case Chat():
            texts = ((message.role, message.content.replace(IMAGE_MARK, "<image>")) for message in prompt.messages)
            return {"messages": [{"role": role, "content": content} for role, content in texts]}
        case Embeds():
            return {"has_input_embeds": True}
    return {}


def _sampling_params(answer: Answer) -> Record:
    """Those that may differ from the defaults of `/generate`, as the server settled them."""
    fields, request = answer.query.sampling, answer.generation.request
    params = {
        name: getattr(fields, name)
        for name in SamplingFields.__struct_fields__
        if name not in GRAMMAR_KINDS
        and (name in answer.model.preferences or getattr(fields, name) != getattr(_DEFAULT_FIELDS, name))
    }
    if request.shaping is not None and request.shaping.grammar is not None:
        params[request.shaping.grammar.kind] = request.shaping.grammar.source
    max_new_tokens = 0 if looks_ahead(answer.query) else request.max_new_tokens
    return params | {"max_new_tokens": max_new_tokens, "sampling_seed": request.sampling.seed}
