"""How a query becomes a request for a model that pools, and which queries suit which kind of model."""

from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.query import PoolingTask, Query
from splitserve.frontend.requests import Limits, check_ids
from splitserve.protocol.info import PoolingInfo
from splitserve.protocol.requests import GenerationRequest, PooledPrompt, Sampling


def pooling_request(query: Query, model: ServedModel, limits: Limits) -> GenerationRequest:
    task, info = _check_fit(query.pooling, model.info.pooling)
    field, max_tokens = query.names.prompt, limits.on_some_engine
    if limits.may_truncate:
        max_tokens = min(max_tokens, info.truncated_length or max_tokens)
    if isinstance(query.prompt, str):
        texts = [query.prompt] if task.first_text is None else [task.first_text, query.prompt]
        texts = [text.lower() for text in texts] if info.lowers_case else texts
        tokenizer = model.require_tokenizer(field)
        prompt_ids, num_second_tokens = tokenizer.encode_framed(texts, field, max_tokens, truncates=limits.may_truncate)
    else:
        assert isinstance(query.prompt, list)
        prompt_ids, num_second_tokens = query.prompt[: max_tokens if limits.may_truncate else None], 0
    if not prompt_ids:
        raise BadRequestError(field, "the prompt is empty")
    if len(prompt_ids) > max_tokens:
        subject = f"{len(prompt_ids)} tokens" + ("" if task.first_text is None else ", with the query's,")
        advice = "shorten it, or start the server with --allow-auto-truncate"
        raise BadRequestError(field, f"{subject} are more than the limit of {max_tokens}; {advice}")
    check_ids(field, prompt_ids, model.info)
    length = len(prompt_ids)
    while length > 1 and prompt_ids[length - 1] == info.padding_id:
        length -= 1
    return GenerationRequest(
        prompt_ids=prompt_ids[:length],
        sampling=Sampling(),
        max_new_tokens=0,
        cache_salt=query.serving.cache_salt,
        priority=query.serving.priority,
        adapter=query.serving.adapter_digest,
        pooled=PooledPrompt(num_second_tokens=max(num_second_tokens - len(prompt_ids) + length, 0)),
    )


def _check_fit(task: PoolingTask | None, info: PoolingInfo | None) -> tuple[PoolingTask, PoolingInfo]:
    if info is None:
        advice = "; to embed with it, start it with --is-embedding"
        is_embedding = task is not None and task.purpose in ("encode", "embed")
        raise BadRequestError(None, f"this model generates text{advice if is_embedding else ', and has no classifier'}")
    if not info.labels:
        kind, purposes = "makes embeddings", {"embed": "/v1/embeddings", "encode": "/encode"}
    else:
        kind, purposes = f"is a classifier with {info.size} labels", {"classify": "/v1/classify", "encode": "/classify"}
    if len(info.labels) == 1:
        kind, purposes = "gives one score", {"rerank": "/v1/rerank"} | purposes
    if task is None or task.purpose not in purposes:
        verb = task.purpose if task else "generate"
        raise BadRequestError(None, f"this model {kind}, and cannot {verb}; use {' or '.join(purposes.values())}")
    if task.dimensions is not None and info.labels:
        raise BadRequestError("dimensions", f"this model {kind}, and only an embedding can be shortened")
    if (task.dimensions or 0) > info.size:
        raise BadRequestError("dimensions", f"this model's embeddings have {info.size}, so ask for at most that")
    return task, info
