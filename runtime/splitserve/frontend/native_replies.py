"""SGLang's own reply format."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgspec

from splitserve.frontend.answer import Answer, Records
from splitserve.frontend.call import Call
from splitserve.protocol.messages import Finish

Json = dict[str, Any]
Triple = tuple[float | None, int, str | None]  # a logprob, its token's id, and that token's text if it was asked for


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a reply holds besides the answer."""

    logprobs: bool
    prompt_start: int | None  # the first position of the prompt's logprobs
    num_top: int
    chosen_ids: list[int]
    token_texts: bool
    hidden_states: bool
    prompt_ids: bool


class NativeReplies:
    """The replies to one call. `extras` has an entry for each of its answers."""

    def __init__(self, extras: Sequence[Extras], *, is_batch: bool) -> None:
        self._extras = extras
        self._is_batch = is_batch  # several answers, or a list of one prompt
        self._streamed: dict[int, LogprobLists] = {}  # by answer, so that each position is converted once

    def whole(self, call: Call) -> Json | list[Json]:
        replies = [self._reply(answer, is_delta=False) for answer in call.answers]
        return replies if self._is_batch else replies[0]

    def event(self, answer: Answer) -> Json:
        reply = self._reply(answer, is_delta=answer.model.options.incremental_streaming_output)
        if self._is_batch:
            reply["index"] = answer.index
        return reply

    def _reply(self, answer: Answer, *, is_delta: bool) -> Json:
        generation, finish, extras = answer.generation, answer.finish, self._extras[answer.index]
        meta_info: Json = {
            "id": answer.rid,
            "finish_reason": finish and _finish_reason(answer, finish),
            "prompt_tokens": answer.num_prompt_tokens,
            "completion_tokens": answer.num_tokens,
            "reasoning_tokens": answer.num_reasoning_tokens,
            "cached_tokens": answer.num_cached_tokens,
            "cached_tokens_details": msgspec.structs.asdict(generation.cached_tokens),
            "dp_rank": generation.dp_rank,
            "weight_version": generation.weight_version,
            "num_retractions": finish.num_preemptions if finish else 0,
        }
        if extras.logprobs:
            meta_info |= self._logprobs(answer, extras, is_delta=is_delta)
        if finish is not None:
            meta_info["e2e_latency"] = answer.read_at - answer.arrived_at
            if drafts := generation.drafts:
                meta_info["spec_verify_ct"] = drafts.num_passes
                meta_info["spec_accept_length"] = drafts.accept_length
                meta_info["spec_accept_rate"] = drafts.accept_rate
            if extras.hidden_states:
                meta_info["hidden_states"] = _hidden_states(answer)
        reply: Json = {"text": answer.new_text if is_delta else answer.text} if answer.has_text else {}
        reply["output_ids"] = answer.new_ids if is_delta else answer.output_ids
        reply["meta_info"] = meta_info
        if extras.prompt_ids:
            reply["prompt_token_ids"] = list(answer.prompt_ids)
        return reply

    def _logprobs(self, answer: Answer, extras: Extras, *, is_delta: bool) -> Json:
        lists = self._streamed.pop(answer.index, None)
        if lists is None:
            lists = LogprobLists(answer, extras)
            lists.add_output(answer.output_ids, answer.records, keeps_old=False)
        else:
            lists.add_output(answer.new_ids, answer.new_records, keeps_old=not is_delta)
        if answer.finish is None:
            self._streamed[answer.index] = lists
        return lists.input | lists.output | {"output_token_logprobs_length": answer.num_tokens}


class LogprobLists:
    """One answer's. No list changes once it is made, since the offline engine hands them to its caller."""

    def __init__(self, answer: Answer, extras: Extras) -> None:
        self._extras = extras
        self._tokenizer = answer.model.tokenizer if extras.token_texts else None
        self._texts: dict[int, str] = {}
        self.input = self._input_lists(answer)
        self.output: dict[str, list[Any]] = {}

    def add_output(self, token_ids: list[int], records: Records, *, keeps_old: bool) -> None:
        new = self._lists("output", token_ids, records)
        self.output = {key: self.output[key] + items for key, items in new.items()} if keeps_old else new

    def _input_lists(self, answer: Answer) -> dict[str, list[Any]]:
        start, records, handoff = self._extras.prompt_start, answer.prompt_records, answer.generation.handoff
        token_ids = [] if start is None else answer.prompt_ids[start:]
        # Another router puts the prefill worker's lists in front of the decode worker's.
        is_receiver = handoff is not None and handoff.side == "receive"
        if not token_ids or is_receiver or len(records) < len(token_ids) - 1:
            return self._lists("input", [], records[:0])
        lists = self._lists("input", token_ids[1:], records[len(records) - len(token_ids) + 1 :])
        for key, items in lists.items():
            items.insert(0, self._triples([None], token_ids[:1])[0] if key == "input_token_logprobs" else None)
        return lists

    def _lists(self, side: str, token_ids: list[int], records: Records) -> dict[str, list[Any]]:
        """After a prompt that is only prefilled there is a record, and no token."""
        logprobs = records["logprob"][: len(token_ids)].tolist()
        lists: dict[str, list[Any]] = {f"{side}_token_logprobs": self._triples(logprobs, token_ids)}
        if self._extras.num_top:
            rows = zip(records["top_logprobs"], records["top_ids"], strict=True)
            lists[f"{side}_top_logprobs"] = [self._triples(values.tolist(), ids.tolist()) for values, ids in rows]
        if chosen_ids := self._extras.chosen_ids:
            chosen = records["chosen_logprobs"]
            lists[f"{side}_token_ids_logprobs"] = [self._triples(values.tolist(), chosen_ids) for values in chosen]
        return lists

    def _triples(self, logprobs: Sequence[float | None], token_ids: Sequence[int]) -> list[Triple]:
        texts = map(self._text_of, token_ids) if self._tokenizer else repeat(None, len(token_ids))
        return list(zip(logprobs, token_ids, texts, strict=True))

    def _text_of(self, token_id: int) -> str:
        if token_id not in self._texts:
            assert self._tokenizer is not None
            self._texts[token_id] = self._tokenizer.backend.decode([token_id], skip_special_tokens=False)
        return self._texts[token_id]


def _hidden_states(answer: Answer) -> list[Any]:
    """The prompt's matrix, then a vector for each token that was fed back. The prompt's last is in the first record."""
    states = [row.tolist() for row in answer.records["hidden_state"]]
    if not states:
        return []
    return [[*(row.tolist() for row in answer.prompt_records["hidden_state"]), states[0]], *states[1:]]


def _finish_reason(answer: Answer, finish: Finish) -> Json:
    if finish.reason == "length":
        return {"type": "length", "length": answer.num_tokens}
    if finish.reason == "stop":
        return {"type": "stop", "matched": answer.matched_stop}
    return {"type": "abort", "message": finish.message, "status_code": finish.status_code, "err_type": None}
