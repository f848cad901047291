"""One sample of one prompt, as its client sees it."""

import time

import numpy as np
import numpy.typing as npt

from splitserve.frontend.catalog import ServedModel
from splitserve.frontend.detokenizer import Detokenizer
from splitserve.frontend.errors import BadRequestError, RequestError, error_of
from splitserve.frontend.query import Query
from splitserve.frontend.shaping import client_field
from splitserve.frontend.stops import StopMatcher
from splitserve.protocol.messages import Finish
from splitserve.protocol.records import record_type
from splitserve.protocol.requests import Inspection
from splitserve.routing.generation import Generation

Records = npt.NDArray[np.void]  # one for each position, with the fields of `record_type`


class Answer:
    """Turns a generation's tokens into text when its reader is ready for them, and ends it at a stop string.

    Tokens go through one at a time however they arrive, so a streamed answer equals an unstreamed one.
    """

    def __init__(
        self,
        index: int,
        rid: str,
        query: Query,
        model: ServedModel,
        generation: Generation,
        first_sample: Generation,
        arrived_at: float,
    ) -> None:
        self.index = index  # among the answers to one call, prompt-major
        self.rid = rid
        self.query = query
        self.model = model
        self.generation = generation
        self.first_sample = first_sample  # of the same prompt; it alone gets the prompt's records
        self.arrived_at = arrived_at
        self.read_at = arrived_at
        self.has_text = not model.options.skip_tokenizer_init
        self.text = ""
        self.new_text = ""  # what the last `advance` added
        self.num_tokens = 0
        self.num_old_tokens = 0  # before the last `advance`
        self.finish: Finish | None = None
        self.matched_stop: str | int | None = None
        fields = query.sampling
        self._keeps_stop = fields.no_stop_trim
        self._stops = None
        if fields.stops_on_text:
            self._stops = StopMatcher(fields.stop_strings, fields.stop_regexes, keep_stop=fields.no_stop_trim)
        self._detokenizer = model.tokenizer and Detokenizer(
            model.tokenizer.backend,
            [] if model.info.is_encoder_decoder else self.prompt_ids,
            skip_special_tokens=fields.skip_special_tokens,
            kept_ids=query.kept_token_ids,
        )

    @property
    def prompt_ids(self) -> list[int]:
        return self.generation.request.prompt_ids

    @property
    def output_ids(self) -> list[int]:
        return self.generation.output_ids[: self.num_tokens]

    @property
    def new_ids(self) -> list[int]:
        return self.generation.output_ids[self.num_old_tokens : self.num_tokens]

    @property
    def prompt_records(self) -> Records:
        """Of the prompt's last tokens, from the position asked for. Empty if the answer was cut short first."""
        source = self.first_sample
        return self._read_records(b"" if source.lacks_prompt_records else source.prompt_records)

    @property
    def borrows_from_other_weights(self) -> bool:
        """Whether the weights were updated between the prompt's records and this sample, which is still wanted."""
        own, source = self.generation, self.first_sample
        if not (source.prompt_records and own.output_ids) or own.is_aborting:
            return False
        is_wanted = own.finish is None or own.finish.reason in ("stop", "length")
        return is_wanted and own.model.model_fingerprint != source.model.model_fingerprint

    @property
    def records(self) -> Records:
        """Of `output_ids`."""
        return self._records_between(0, self.num_tokens)

    @property
    def new_records(self) -> Records:
        """Of `new_ids`."""
        return self._records_between(self.num_old_tokens, self.num_tokens)

    @property
    def num_record_bytes(self) -> int:
        return len(self.generation.records) + len(self.first_sample.prompt_records) + len(self.generation.vector)

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.generation.request.prompt_ids)

    @property
    def num_cached_tokens(self) -> int:
        cached = self.generation.cached_tokens
        return cached.device + cached.host + cached.storage + cached.peer

    @property
    def num_reasoning_tokens(self) -> int:
        """The token that ends the reasoning counts."""
        if self.query.reasoning_end_id is None:
            return 0
        try:
            return self.generation.output_ids.index(self.query.reasoning_end_id, 0, self.num_tokens) + 1
        except ValueError:
            return self.num_tokens

    @property
    def error(self) -> RequestError | None:
        finish = self.finish
        if finish is None or finish.reason != "error":
            return None
        engine_field, _, problem = (finish.message or "").partition(": ")
        if finish.status_code == 400 and (field := client_field(self.query, engine_field)):
            return BadRequestError(field, problem)
        return error_of(finish)

    def advance(self) -> None:
        """Take in all that the generation has gained."""
        finish = self.generation.finish
        self.read_at = time.monotonic()
        self.num_old_tokens = self.num_tokens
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

    def _records_between(self, start: int, end: int) -> Records:
        size = self.generation.record_bytes
        return self._read_records(self.generation.records[start * size : end * size])

    def _read_records(self, data: bytes | bytearray) -> Records:
        """`data` can no longer grow once an array looks at it."""
        inspection = self.generation.request.inspection or Inspection()
        return np.frombuffer(data, record_type(inspection, self.model.info.hidden_size))


class LookAhead(Answer):
    """An answer of no tokens, whose one record tells what the model makes of the whole prompt."""

    @property
    def records(self) -> Records:
        return self._records_between(0, 1)

    @property
    def new_records(self) -> Records:
        return self.records

    def advance(self) -> None:
        self.read_at = time.monotonic()
        self.finish = self.generation.finish
