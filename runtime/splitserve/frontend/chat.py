"""A conversation to be answered, whichever dialect it came in."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from splitserve.frontend.images.given import GivenImage

CHARS_PER_MESSAGE = 64  # what a message costs to render besides its text
IMAGE_MARK = f"<image {secrets.token_hex(16)}>"  # no client can write it


@dataclass(frozen=True)
class PastCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[PastCall, ...] = ()
    call_id: str | None = None  # of the call that a tool's message answers
    images: tuple[GivenImage, ...] = ()  # one for each `IMAGE_MARK` in its content


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: dict[str, Any] | None  # a JSON schema
    is_strict: bool


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    offered: tuple[Tool, ...] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    allowed_names: frozenset[str] | None = None  # None allows all that are offered
    allows_several: bool = True

    @property
    def callable(self) -> list[Tool]:
        names = frozenset() if self.mode == "none" else self.allowed_names
        return [tool for tool in self.offered if names is None or tool.name in names]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    tools: ToolUse = ToolUse()
    wants_reasoning: bool | None = None  # None leaves it to the model
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # in tokens
    separates_reasoning: bool = True

    @property
    def images(self) -> tuple[GivenImage, ...]:
        return tuple(image for message in self.messages for image in message.images)

    @property
    def cost_in_chars(self) -> int:
        cost = len(str(self.template_variables)) + len(str(self.tools.offered))
        for message in self.messages:
            cost += CHARS_PER_MESSAGE + len(message.content) + len(message.name or "") + len(message.reasoning or "")
            cost += sum(CHARS_PER_MESSAGE + len(call.name) + len(call.arguments) for call in message.calls)
        return cost
