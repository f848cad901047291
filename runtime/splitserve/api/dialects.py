"""What the requests of OpenAI's and Anthropic's routes have in common."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from splitserve.frontend.chat import IMAGE_MARK, Chat, Tool, ToolUse
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import Unsupported
from splitserve.frontend.images.given import GivenImage, given_image
from splitserve.frontend.query import UNSUPPORTED_EVERYWHERE, FieldNames, Query, Rid, new_rid
from splitserve.frontend.sampling import UNSUPPORTED_SAMPLING, SamplingFields, TokenCount
from splitserve.frontend.serving import Serving
from splitserve.protocol.requests import Grammar, Inspection

MAX_MESSAGES = 16384
MAX_TOOLS = 512

Json = dict[str, Any]
ToolName = Annotated[str, Meta(pattern=r"\A[^\s<>\[\](){}\"\\]([^\x00-\x1f<>\[\](){}\"\\]){0,127}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

UNSUPPORTED: Unsupported = {
    **UNSUPPORTED_EVERYWHERE,
    **UNSUPPORTED_SAMPLING,
    "min_new_tokens": (0,),
    "input_embeds": (),
    "session_params": (),
    "require_reasoning": (False,),
    "return_token_ids": (False,),
    "return_prompt_token_ids": (False,),
}


class DialectFields(SamplingFields, kw_only=True):
    min_new_tokens: TokenCount = msgspec.field(default=0, name="min_tokens")
    model: str = ""
    seed: int | None = None
    sampling_seed: int | None = None
    stream: bool = False
    rid: Rid = msgspec.field(default_factory=new_rid)

    def query(
        self,
        body: Mapping[str, Any],
        prompt: str | list[int] | Chat,
        names: FieldNames,
        serving: Serving,
        *,
        rid: str | None = None,
        default_max_tokens: int | None = None,
        grammar: Grammar | None = None,
        inspection: Inspection | None = None,
    ) -> Query:
        """`body` is what these fields were read from."""
        return Query(
            rid=rid or self.rid,
            batch_rid=self.rid,
            prompt=prompt,
            images=prompt.images if isinstance(prompt, Chat) else (),
            sampling=self,
            seed=self.sampling_seed if self.seed is None else self.seed,
            max_new_tokens=getattr(self, names.max_new_tokens),
            default_max_new_tokens=default_max_tokens,
            is_streaming=self.stream,
            names=names,
            given_fields={name for name in self.__struct_encode_fields__ if body.get(name) is not None},
            serving=serving,
            needs_text=True,
            grammar=grammar,
            inspection=inspection,
        )


class TextPart(msgspec.Struct):
    type: str
    text: str | None = None


def join_text(field: str, content: str | Sequence[TextPart], types: tuple[str, ...] = ("text",)) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        if part.type not in types or part.text is None:
            raise BadRequestError(
                f"{field}[{index}]", f'only parts like {{"type": "{types[0]}", "text": ...}} are supported'
            )
    return "\n".join(part.text or "" for part in content)


class ImageSource(msgspec.Struct):
    type: Literal["base64", "url"]
    data: str | None = None
    url: str | None = None


class Part(TextPart):
    """Text, or an image in the fields of any dialect."""

    image_url: str | Json | None = None
    detail: str | None = None
    source: ImageSource | None = None

    def as_image(self, field: str) -> GivenImage:
        if self.source is None:
            return given_image(field, self.image_url, self.detail)
        return given_image(field, self.source.url if self.source.type == "url" else f"data:;base64,{self.source.data}")


def join_parts(
    field: str, content: str | Sequence[Part], image_type: str | None, text_types: tuple[str, ...] = ("text",)
) -> tuple[str, tuple[GivenImage, ...]]:
    """The text with a mark for each image, and the images. `image_type` is None where there may be none."""
    if isinstance(content, str) or image_type is None:
        return join_text(field, content, text_types), ()
    texts, images = [], []
    for index, part in enumerate(content):
        if part.type == image_type:
            images.append(part.as_image(f"{field}[{index}]"))
        elif part.type not in text_types or part.text is None:
            raise BadRequestError(
                f"{field}[{index}]", f'only parts like {{"type": "{text_types[0]}", "text": ...}} and {image_type} work'
            )
        texts.append(IMAGE_MARK if part.type == image_type else part.text or "")
    return join_lines(texts), tuple(images)


def join_lines(texts: Sequence[str]) -> str:
    """What stands beside an image is the template's to say."""
    runs = itertools.groupby(texts, key=lambda text: text == IMAGE_MARK)
    return "".join(("" if is_image else "\n").join(run) for is_image, run in runs)


def grammar_from(field: str, kind: Literal["json_schema", "structural_tag"], source: object) -> Grammar:
    if source is None:
        raise BadRequestError(field, "required")
    try:
        return Grammar(kind=kind, source=msgspec.json.encode(source).decode())
    except RecursionError:
        raise BadRequestError(field, "is nested too deeply") from None


def tool_use(
    tools: Sequence[Tool], mode: Literal["none", "auto", "required"], names: Sequence[str] | None, allows_several: bool
) -> ToolUse:
    """`names` are the tools that `tool_choice` narrows the choice to."""
    offered: set[str] = set()
    for index, tool in enumerate(tools):
        if tool.name in offered:
            raise BadRequestError(f"tools[{index}]", f"an earlier tool is named {tool.name!r} too")
        if (tool.parameters or {}).get("type", "object") != "object":
            raise BadRequestError(f"tools[{index}]", 'the schema of its arguments must have the type "object"')
        offered.add(tool.name)
    if unknown := set(names or ()) - offered:
        raise BadRequestError("tool_choice", f"names {min(unknown)!r}, which is not among the tools")
    use = ToolUse(
        offered=tuple(tools),
        mode=mode,
        allowed_names=None if names is None else frozenset(names),
        allows_several=allows_several,
    )
    if mode == "required" and not use.callable:
        raise BadRequestError("tool_choice", "requires a call, and there is no tool to call")
    return use


def named_event(payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), msgspec.json.encode(payload))
