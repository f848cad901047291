"""The public interface of logit processors. A package offers its classes as entry points of `ENTRY_POINT_GROUP`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["ENTRY_POINT_GROUP", "LogitProcessor", "ProcessorContext"]

ENTRY_POINT_GROUP = "splitserve.logit_processors"


@dataclass(frozen=True, kw_only=True)
class ProcessorContext:
    """What a processor may know about the model and the request. It may gain fields."""

    vocab_size: int  # the number of logits
    eos_token_ids: Sequence[int]
    added_token_ids: Mapping[str, int]  # by text, such as "</think>"; empty with --skip-tokenizer-init
    prompt_ids: Sequence[int]

    def check_token_id(self, name: str, token_id: int) -> None:
        """On a GPU an index that is out of range ends the whole engine, so check each id that a client gives."""
        if type(token_id) is not int or not 0 <= token_id < self.vocab_size:
            raise ValueError(f"{name}: {token_id!r} is outside the vocabulary of {self.vocab_size} tokens")


class LogitProcessor(ABC):
    """One is made for each answer on each engine that the answer reaches."""

    @abstractmethod
    def __init__(self, params: Mapping[str, Any], context: ProcessorContext) -> None:
        """Runs on a helper thread, with the request's `custom_params`. A `ValueError` refuses the request."""

    @abstractmethod
    def __call__(self, logits: "Tensor", output_ids: Sequence[int]) -> None:
        """Change `logits`, [token id] in float32 on the model's device, in place, before the next token is drawn.

        The change must depend on the arguments alone: a call may be repeated, and the first may come in mid-answer.
        Every request waits for this, so it must not read a value back from the device.
        """
