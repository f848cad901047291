"""The options of speculative decoding."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.parsing import option
from splitserve.options.values import flag_of

MAX_DRAFT_SLOTS = 64  # a token's ancestors are the bits of one word

Algorithm = Literal["EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM"]


@dataclass(frozen=True)
class SpeculationOptions:
    speculative_algorithm: Algorithm | None = option(
        None, "What proposes drafts. Default: what the draft model's config.json says, or else nothing."
    )
    speculative_draft_model_path: str | None = option(
        None, "The draft model, in any form that --model-path takes.", aliases=("speculative_draft_model",)
    )
    speculative_draft_model_revision: str | None = option(None, "Its hub branch, tag or commit.")
    speculative_num_steps: Annotated[int, Meta(ge=1, lt=MAX_DRAFT_SLOTS)] | None = option(
        None, "The most drafts that one pass can accept. Default: 5 for EAGLE's trees, else 3."
    )
    speculative_eagle_topk: Annotated[int, Meta(ge=1, le=16)] | None = option(
        None, "The branches at each step; 1 is a chain. Default: 4 for EAGLE, unless only the steps are given; else 1."
    )
    speculative_num_draft_tokens: Annotated[int, Meta(ge=2, le=MAX_DRAFT_SLOTS)] | None = option(
        None, "The tokens that one pass verifies, the last known one included. Default: 8. A chain has its steps + 1."
    )
    speculative_token_map: str | None = option(
        None, "For EAGLE, a list of the ids that drafts may have, as a file from torch.save or REPOSITORY/FILE."
    )
    disable_adaptive_speculation: bool = option(False, "Draft at full depth even where that is expected to be slower.")

    def __post_init__(self) -> None:
        algorithm, path = self.speculative_algorithm, self.speculative_draft_model_path
        if not self.is_enabled and (given := [name for name, value in vars(self).items() if value]):
            raise OptionError(f"{flag_of(given[0])} needs --speculative-algorithm or a draft model")
        if algorithm in ("EAGLE3", "STANDALONE") and path is None:
            raise OptionError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path")
        if self.speculative_draft_model_revision and path is None:
            raise OptionError("--speculative-draft-model-revision needs --speculative-draft-model-path")

    @property
    def is_enabled(self) -> bool:
        return bool(self.speculative_algorithm or self.speculative_draft_model_path)
