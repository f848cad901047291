"""The sampling fields, which every API spells the same way."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from splitserve.frontend.fields import Unsupported
from splitserve.scheduler.validation import MAX_LOGIT_BIAS

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 32
MAX_STOP_REGEXES = 8
MAX_STOP_CHARS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_BIASES = 65536

TokenId = Annotated[int, Meta(ge=0)]
TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-MAX_LOGIT_BIAS, le=MAX_LOGIT_BIAS)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
GrammarText = Annotated[str, Meta(min_length=1)]

UNSUPPORTED_SAMPLING: Unsupported = {"beam_width": (1,)}


class SamplingFields(msgspec.Struct, kw_only=True):
    temperature: Temperature = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=MAX_BIASES)] = {}
    min_new_tokens: TokenCount = 0
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_regex: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_REGEXES)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    json_schema: GrammarText | dict[str, Any] | None = None
    regex: GrammarText | None = None
    ebnf: GrammarText | None = None
    structural_tag: GrammarText | dict[str, Any] | None = None
    custom_params: dict[str, Any] = {}
    stream_interval: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def stop_regexes(self) -> list[str]:
        return [self.stop_regex] if isinstance(self.stop_regex, str) else self.stop_regex

    @property
    def stops_on_text(self) -> bool:
        return bool(self.stop or self.stop_regex)

    @classmethod
    def spelling_of(cls, name: str) -> str:
        """An API may rename a field, by declaring it again with `msgspec.field(name=...)`."""
        return cls.__struct_encode_fields__[cls.__struct_fields__.index(name)]


class SamplingParams(SamplingFields, forbid_unknown_fields=True):
    """As SGLang's `sampling_params` has them."""

    max_new_tokens: TokenCount | None = None
    sampling_seed: int | None = None
    spaces_between_special_tokens: bool = True  # has no effect on a tokenizer.json, in transformers either
