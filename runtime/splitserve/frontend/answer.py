"""One sample of one prompt, as its client sees it."""

import time

from splitserve.frontend.detokenizer import Detokenizer
from splitserve.frontend.query import Query
from splitserve.frontend.stops import StopMatcher
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.protocol.messages import Finish
from splitserve.routing.dispatch import Generation


class Answer:
    """Turns a generation's tokens into text when its reader is ready for them, and ends it at a stop string.

    Tokens go through one at a time however they arrive, so a streamed answer equals an unstreamed one.
    """

    def __init__(
        self, index: int, rid: str, query: Query, generation: Generation, tokenizer: Tokenizer | None, arrived_at: float
    ) -> None:
        self.index = index  # among the answers to one call, prompt-major
        self.rid = rid
        self.generation = generation
        self.arrived_at = arrived_at
        self.read_at = arrived_at
        self.has_text = tokenizer is not None
        self.text = ""
        self.new_text = ""  # what the last `advance` added
        self.num_tokens = 0
        self.finish: Finish | None = None
        self.matched_stop: str | int | None = None
        fields = query.sampling
        self._keeps_stop = fields.no_stop_trim
        self._stops = StopMatcher(fields.stop_strings, keep_stop=fields.no_stop_trim) if fields.stop else None
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer.backend, generation.request.prompt_ids, skip_special_tokens=fields.skip_special_tokens
        )

    @property
    def output_ids(self) -> list[int]:
        return self.generation.output_ids[: self.num_tokens]

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.generation.request.prompt_ids)

    @property
    def num_cached_tokens(self) -> int:
        cached = self.generation.cached_tokens
        return cached.device + cached.host + cached.storage + cached.peer

    def advance(self) -> None:
        """Take in all that the generation has gained."""
        finish = self.generation.finish
        self.read_at = time.monotonic()
        if self._detokenizer:
            self.new_text = self._read_text(self._detokenizer, finish)
            self.text += self.new_text
        if self._stops and self._stops.matched is not None:
            self.matched_stop = self._stops.matched
            self.finish = Finish(reason="stop", num_preemptions=finish.num_preemptions if finish else 0)
            return
        self.num_tokens = len(self.generation.output_ids)
        if finish is not None:
            self.finish, self.matched_stop = finish, finish.matched_token_id

    def _read_text(self, detokenizer: Detokenizer, finish: Finish | None) -> str:
        token_ids = self.generation.output_ids[self.num_tokens :]
        if finish is not None and finish.reason == "stop" and not self._keeps_stop:
            token_ids = token_ids[:-1]
        stops = self._stops
        if stops is None:
            text = "".join(map(detokenizer.step, token_ids))
            return text if finish is None else text + detokenizer.flush()
        text = ""
        for token_id in token_ids:
            self.num_tokens += 1
            text += stops.feed(detokenizer.step(token_id))
            if stops.matched is not None:
                return text
        return text if finish is None else text + stops.feed(detokenizer.flush()) + stops.release()
