"""`--preferred-sampling-params`: a server's own defaults, for the fields that a client leaves out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from splitserve.errors import StartupError
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.query import Query
from splitserve.frontend.sampling import UNSUPPORTED_SAMPLING, SamplingFields, SamplingParams
from splitserve.frontend.shaping import GRAMMAR_KINDS
from splitserve.frontend.stops import compile_stop_regex

# These decide the form of a reply, or need another field of the request.
ONLY_FOR_CLIENTS = frozenset({"n", "custom_params", *GRAMMAR_KINDS})


def read_preferences(text: str | None) -> dict[str, Any]:
    try:
        values = msgspec.json.decode(text or "{}", type=dict[str, Any])
        params = read_fields(values, SamplingParams, UNSUPPORTED_SAMPLING)
        if fixed := ONLY_FOR_CLIENTS & values.keys():
            raise BadRequestError(min(fixed), "only a request may set this")
        if params.top_k == 0:
            raise BadRequestError("top_k", "0 would leave no token; use -1 for no limit")
        for pattern in params.stop_regexes:
            compile_stop_regex("stop_regex", pattern)
    except (msgspec.DecodeError, BadRequestError) as error:
        raise StartupError(f"--preferred-sampling-params: {error}") from None
    return {name: getattr(params, name) for name in params.__struct_fields__ if values.get(name) is not None}


def apply_preferences(query: Query, preferences: Mapping[str, Any]) -> Query:
    fields = query.sampling
    changes = {
        name: value
        for name, value in preferences.items()
        if name in SamplingFields.__struct_fields__ and fields.spelling_of(name) not in query.given_fields
    }
    query = dataclasses.replace(query, sampling=msgspec.structs.replace(fields, **changes))
    if query.seed is None:
        query = dataclasses.replace(query, seed=preferences.get("sampling_seed"))
    if "max_new_tokens" in preferences and "max_new_tokens" not in query.given_fields:
        query = dataclasses.replace(query, default_max_new_tokens=preferences["max_new_tokens"])
    return query
