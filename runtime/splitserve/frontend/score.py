"""Scoring: how likely each of some tokens is to follow a query joined with an item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from splitserve.frontend.answer import Answer
from splitserve.frontend.call import Call
from splitserve.frontend.errors import BadRequestError, UnavailableError
from splitserve.frontend.fields import Unsupported, read_fields
from splitserve.frontend.query import UNSUPPORTED_EVERYWHERE, FieldNames, Query, Rid, check_batch_size, new_rid
from splitserve.frontend.sampling import SamplingFields, TokenId
from splitserve.frontend.serving import read_serving
from splitserve.protocol.requests import Inspection

MAX_REPEATED_QUERY = 2**24  # characters or ids: each item is joined with its own copy

UNSUPPORTED: Unsupported = {
    **UNSUPPORTED_EVERYWHERE,
    "bootstrap_host": (),
    "bootstrap_room": (),
    "session_params": (),
    "custom_logit_processor": (),
}


class ScoreFields(msgspec.Struct, kw_only=True):
    query: str | list[TokenId] = ""
    items: str | Annotated[list[str | list[TokenId]], Meta(min_length=1)]
    label_token_ids: Annotated[list[TokenId], Meta(min_length=1)]
    apply_softmax: bool = False
    item_first: bool = False
    rid: Rid = msgspec.field(default_factory=new_rid)


@dataclass(frozen=True)
class ScoreRequest:
    queries: list[Query]
    apply_softmax: bool

    def scores(self, call: Call) -> list[list[float]]:
        scores = [self._scores_of(answer) for answer in call.answers]
        if len({answer.generation.model.model_fingerprint for answer in call.answers}) > 1:
            raise UnavailableError("the weights changed between two items, whose scores cannot be compared; try again")
        return scores

    def _scores_of(self, answer: Answer) -> list[float]:
        if not len(answer.records):
            raise UnavailableError("the request was aborted before every item had its scores")
        logprobs = answer.records["chosen_logprobs"][0].astype(np.float64)
        if self.apply_softmax:
            logprobs -= np.logaddexp.reduce(logprobs)
        scores: list[float] = np.exp(logprobs).tolist()
        return scores


def read_score_request(values: Mapping[str, Any], max_items: int | None = None) -> ScoreRequest:
    fields = read_fields(values, ScoreFields, UNSUPPORTED)
    items: list[Any] = [fields.items] if isinstance(fields.items, str) else fields.items
    query: Any = fields.query or type(items[0])()
    check_batch_size("items", len(items), max_items)
    if any(type(item) is not type(query) for item in items):
        raise BadRequestError("items", "the query and its items must all be text, or all be lists of token ids")
    if max_items is not None and (len(items) - 1) * len(query) > MAX_REPEATED_QUERY:
        raise BadRequestError(
            "items", f"together they repeat more than {MAX_REPEATED_QUERY} characters or ids of query"
        )
    sampling, inspection = SamplingFields(temperature=0), Inspection(chosen_ids=fields.label_token_ids)
    queries = [
        Query(
            rid=f"{fields.rid}_{index}",
            batch_rid=fields.rid,
            prompt=item + query if fields.item_first else query + item,
            sampling=sampling,
            seed=0,
            max_new_tokens=0,
            default_max_new_tokens=None,
            is_streaming=False,
            names=FieldNames(f"items[{index}]", "items", inspection="label_token_ids", chosen_ids="label_token_ids"),
            given_fields=SamplingFields.__struct_fields__,
            serving=serving,
            inspection=inspection,
            joins_previous=not fields.item_first,
        )
        for index, (item, serving) in enumerate(zip(items, read_serving(values, len(items), len(items)), strict=True))
    ]
    return ScoreRequest(queries, fields.apply_softmax)
