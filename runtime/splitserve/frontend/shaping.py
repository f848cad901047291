"""Gathers what a query says about its logits: penalties, biases, a processor and a grammar."""

from typing import Literal

import msgspec

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.query import Query
from splitserve.guidance.errors import GuideError
from splitserve.guidance.formats import check_form
from splitserve.protocol.requests import Grammar, NamedProcessor, Shaping

MAX_GRAMMAR_BYTES = 2**20
MAX_PARAMS_BYTES = 2**20
MAX_PARAMS_DEPTH = 32

GRAMMAR_KINDS: tuple[Literal["json_schema", "regex", "ebnf", "structural_tag"], ...] = (
    "json_schema",
    "regex",
    "ebnf",
    "structural_tag",
)
_PLAIN = Shaping()


def shaping_of(query: Query, max_new_tokens: int) -> Shaping | None:
    fields = query.sampling
    shaping = Shaping(
        repetition_penalty=fields.repetition_penalty,
        frequency_penalty=fields.frequency_penalty,
        presence_penalty=fields.presence_penalty,
        logit_bias=fields.logit_bias,
        min_new_tokens=min(fields.min_new_tokens, max_new_tokens),
        processor=_processor_of(query),
        grammar=grammar_of(query),
    )
    return None if shaping == _PLAIN else shaping


def client_field(query: Query, engine_field: str) -> str | None:
    """The client's name for a field that only an engine can find fault with."""
    if engine_field in (*GRAMMAR_KINDS, "grammar"):
        return next(iter(_grammar_fields(query)), None)
    if engine_field == "custom_params":
        return query.field(engine_field)
    return engine_field if engine_field == "custom_logit_processor" else None


def _grammar_fields(query: Query) -> list[str]:
    own = [query.names.grammar] if query.grammar else []
    return own + [query.field(kind) for kind in GRAMMAR_KINDS if getattr(query.sampling, kind) is not None]


def grammar_of(query: Query) -> Grammar | None:
    match _grammar_fields(query):
        case []:
            return None
        case [first, second, *_]:
            raise BadRequestError(second, f"an answer can follow only one grammar, and {first} gives another")
        case fields:
            (field,) = fields
    grammar = query.grammar
    try:
        for kind in GRAMMAR_KINDS:
            if (value := getattr(query.sampling, kind)) is not None:
                grammar = Grammar(kind=kind, source=value if isinstance(value, str) else _to_json(value).decode())
        assert grammar is not None
        num_bytes = len(grammar.source.encode())
    except ValueError as error:
        raise BadRequestError(field, f"cannot be written as JSON: {error}") from None
    if num_bytes > MAX_GRAMMAR_BYTES:
        raise BadRequestError(field, f"has {num_bytes} bytes, and a grammar may have {MAX_GRAMMAR_BYTES}")
    try:
        check_form(grammar)
    except GuideError as error:
        raise BadRequestError(field, str(error)) from None
    if grammar.after_token_id is None:
        return msgspec.structs.replace(grammar, after_token_id=query.reasoning_end_id)
    return grammar


def _processor_of(query: Query) -> NamedProcessor | None:
    name, params = query.serving.processor, query.sampling.custom_params
    if not params:
        return NamedProcessor(name=name) if name else query.processor
    field = query.field("custom_params")
    if name is None:
        raise BadRequestError(field, "these are a processor's arguments, and custom_logit_processor names none")
    # An engine skips a message that it cannot read, so only plain and shallow values may go into one.
    try:
        packed = _to_json(params)
        params = msgspec.json.decode(packed)
        msgspec.msgpack.encode(params)
    except (ValueError, OverflowError, RecursionError) as error:
        raise BadRequestError(field, f"must be JSON with numbers of at most 64 bits: {error}") from None
    if len(packed) > MAX_PARAMS_BYTES or _is_deeper(params, MAX_PARAMS_DEPTH):
        raise BadRequestError(field, f"may have {MAX_PARAMS_BYTES} bytes and {MAX_PARAMS_DEPTH} levels")
    return NamedProcessor(name=name, params=params)


def _to_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
