"""Takes a call's queries in: tokenizes and checks them all, before any is started."""

import asyncio
import dataclasses
import random
from collections.abc import Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.chat import Chat
from splitserve.frontend.embeds import Embeds
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.images.prompt import place_after, place_images
from splitserve.frontend.pooling_requests import pooling_request
from splitserve.frontend.preferences import apply_preferences
from splitserve.frontend.query import Query
from splitserve.frontend.requests import MAX_LOGPROBS, Limits, build_requests, count_logprobs, too_many_logprobs
from splitserve.frontend.shaping import GRAMMAR_KINDS
from splitserve.frontend.stops import compile_stop_regex
from splitserve.protocol.requests import GenerationRequest, Picture

# Each sample takes its own copy of these to its engine.
MAX_REPEATED_TOKENS = 2**24
MAX_EXTRA_BYTES = 128 * 2**20
MAX_DISTINCT_REGEXES = 64

MAX_INLINE_CHARS = 4096  # more text than this is tokenized off the event loop
CHARS_PER_ITEM = 64  # what a prompt or a message costs besides its text
IDS_PER_CHAR = 64  # ids are only checked, which is this much cheaper than tokenizing
TRUNCATED_CHARS_PER_TOKEN = 16  # of a text that will be cut anyway, no more is tokenized


@dataclass(frozen=True)
class Job:
    """A query as the model has settled it, and a request for each of its samples."""

    query: Query
    samples: list[GenerationRequest]


class Intake:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="splitserve-tokenizer")
        self._seed_sources: dict[int, random.Random] = {}  # by --random-seed, which a new revision may change

    async def take(
        self, queries: Sequence[Query], model: ServedModel, limits: Limits, *, limits_totals: bool
    ) -> list[Job]:
        """Each query has its limits. With `limits_totals`, so have all of them together."""
        if (num_answers := sum(query.sampling.n for query in queries)) > limits.max_answers:
            first = queries[0]
            raise BadRequestError(
                first.field("n") if first.sampling.n > 1 else first.names.prompt.partition("[")[0],
                f"asks for {num_answers} answers, and --max-queued-requests is {limits.max_answers}; split the request",
            )
        if model.options.random_seed is not None and "sampling_seed" not in model.preferences:
            queries = self._seeded(queries, model.options.random_seed)
        if limits_totals:
            limits = dataclasses.replace(limits, default_logprobs=MAX_LOGPROBS // len(queries))

        def take_all() -> list[Job]:
            jobs, totals = [], Totals()
            for query in queries:
                jobs.append(_job_of(query, model, limits))
                (totals if limits_totals else Totals()).add(jobs[-1], model)
            return jobs

        if sum(map(_cost_in_chars, queries)) <= MAX_INLINE_CHARS:
            return take_all()
        return await asyncio.get_running_loop().run_in_executor(self._threads, take_all)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _seeded(self, queries: Sequence[Query], random_seed: int) -> list[Query]:
        draw = self._seed_sources.setdefault(random_seed, random.Random(random_seed)).getrandbits
        return [dataclasses.replace(query, seed=draw(64)) if query.seed is None else query for query in queries]


@dataclass
class Totals:
    """What grows with the number of answers, and not with the size of the body."""

    num_repeated_tokens: int = 0
    num_extra_bytes: int = 0
    num_logprobs: int = 0
    regexes: set[str] = dataclasses.field(default_factory=set)

    def add(self, job: Job, model: ServedModel) -> None:
        query, first, num_samples = job.query, job.samples[0], len(job.samples)
        self.num_repeated_tokens += (num_samples - 1) * len(first.prompt_ids)
        if self.num_repeated_tokens > MAX_REPEATED_TOKENS:
            raise BadRequestError(query.field("n"), f"the samples repeat more than {MAX_REPEATED_TOKENS} prompt tokens")
        self.num_extra_bytes += num_samples * first.count_extra_bytes()
        if self.num_extra_bytes > MAX_EXTRA_BYTES:
            raise BadRequestError(
                query.field("n") if num_samples > 1 else query.names.prompt,
                f"the answers' grammars, biases, embeddings and images come to more than {MAX_EXTRA_BYTES} bytes",
            )
        self.num_logprobs += count_logprobs(job.samples, model.info)
        if self.num_logprobs > MAX_LOGPROBS:
            raise too_many_logprobs(query, self.num_logprobs)
        self.regexes.update(query.sampling.stop_regexes)
        if len(self.regexes) > MAX_DISTINCT_REGEXES:
            raise BadRequestError(query.field("stop_regex"), f"a batch may have {MAX_DISTINCT_REGEXES} different ones")


def _job_of(query: Query, model: ServedModel, limits: Limits) -> Job:
    if query.pooling or model.info.pooling:
        return Job(query, [pooling_request(query, model, limits)])
    if preferences := model.chat_preferences if isinstance(query.prompt, Chat) else model.preferences:
        query = apply_preferences(query, preferences)
    if query.needs_text:
        model.require_tokenizer(query.names.prompt)
    if query.sampling.stops_on_text:
        model.require_tokenizer(query.field("stop" if query.sampling.stop else "stop_regex"))
        for pattern in query.sampling.stop_regexes:
            compile_stop_regex(query.field("stop_regex"), pattern)
    prompt = query.prompt
    if isinstance(prompt, Chat):
        query, prompt = model.require_chat(query.names.prompt).settle(query, limits.on_some_engine)
    prompt_ids, prompt_embeds = _encode_prompt(prompt, query, model, limits)
    prompt_ids, pictures = with_images(query, prompt_ids, model)
    if query.refine is not None:
        query = query.refine(query, model, prompt_ids)
    return Job(query, build_requests(query, prompt_ids, prompt_embeds, model.info, limits, pictures))


def with_images(query: Query, prompt_ids: list[int], model: ServedModel) -> tuple[list[int], list[Picture]]:
    """`prompt_ids` begin with the query's history, if it has one."""
    if not query.has_images:
        return prompt_ids, []
    field, history, images, vision = query.names.prompt, query.history, query.processed_images, model.info.vision
    if vision is None:
        raise BadRequestError("session_params", "the session has images, and this model takes none")
    if history is None:
        return place_images(field, prompt_ids, images, vision)
    return place_after(history, field, prompt_ids[len(history.token_ids) :], images, vision)


def _encode_prompt(
    prompt: str | list[int] | Embeds, query: Query, model: ServedModel, limits: Limits
) -> tuple[list[int], bytes]:
    """Its ids, and its embeddings if it has those instead."""
    field, max_tokens = query.names.prompt, limits.on_some_engine
    if query.has_images:  # a cut would separate them from their tokens
        limits = dataclasses.replace(limits, may_truncate=False)
    kept = slice(max_tokens - 1 if limits.may_truncate else None)
    if isinstance(prompt, Embeds):
        embeds = prompt.checked(field, model.info.hidden_size)[kept]
        return [0] * len(embeds), embeds.tobytes()
    if isinstance(prompt, str) and limits.may_truncate:
        prompt = prompt[: TRUNCATED_CHARS_PER_TOKEN * max_tokens]
    prompt_ids = (
        prompt if isinstance(prompt, list) else model.require_tokenizer(field).encode(prompt, field, max_tokens)
    )
    if query.history is not None:
        has_bos = model.tokenizer is not None and prompt_ids[:1] == [model.tokenizer.bos_token_id]
        prompt_ids = query.history.token_ids + prompt_ids[has_bos:]
    return prompt_ids[kept] if limits.may_truncate else prompt_ids, b""


def _cost_in_chars(query: Query) -> int:
    fields = query.sampling
    if query.has_images:
        return MAX_INLINE_CHARS + 1
    if query.grammar or fields.custom_params or fields.stop_regex or any(getattr(fields, k) for k in GRAMMAR_KINDS):
        return MAX_INLINE_CHARS + 1
    num_history_tokens = len(query.history.token_ids) if query.history else 0
    return _prompt_cost_in_chars(query) + len(fields.logit_bias) + num_history_tokens // IDS_PER_CHAR


def _prompt_cost_in_chars(query: Query) -> int:
    match query.prompt:
        case str(text):
            return CHARS_PER_ITEM + len(text) + len((query.pooling and query.pooling.first_text) or "")
        case Chat() as chat:
            return chat.cost_in_chars
        case Sized() as token_ids:
            return 1 + len(token_ids) // IDS_PER_CHAR
        case _:
            return MAX_INLINE_CHARS + 1
