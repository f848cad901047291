"""The user's own requests, from a file of JSON lines."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from splitserve.bench.loads import Api, Json, as_prompt
from splitserve.errors import OptionError

NotEmpty = msgspec.Meta(min_length=1)


class _Message(msgspec.Struct):
    role: str


class _Line(msgspec.Struct):
    """The fields that a measurement depends on. The server judges the others."""

    prompt: Annotated[str, NotEmpty] | Annotated[list[int], NotEmpty] | None = None
    messages: Annotated[list[_Message], NotEmpty] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    n: Literal[1] | None = None


def read_dataset(path: Path, api: Api | None) -> list[Json]:
    """With `api`, all lines go to that route."""
    requests = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                try:
                    requests += [_request(line, api)] if line.strip() else []
                except (ValueError, RecursionError) as error:
                    raise OptionError(f"--dataset: {path}, line {number}: {error}") from None
    except OSError as error:
        raise OptionError(f"--dataset: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise OptionError(f"--dataset: {path} is not UTF-8; save it in that encoding") from None
    if not requests:
        raise OptionError(f"--dataset: {path} holds no request")
    return requests


def _request(line: str, api: Api | None) -> Json:
    try:
        fields: dict[str, Any] = msgspec.json.decode(line.strip(), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}; each line must be one JSON object") from None
    if isinstance(fields.get("body"), dict):  # a line of OpenAI's batch format
        fields = fields["body"]
    # A table with gaps is saved with nulls in them, and with 200.0 for 200 in the rest of their columns.
    fields = {name: _whole(value) for name, value in fields.items() if value is not None}
    known = msgspec.convert(fields, _Line)
    if (known.prompt is None) == (known.messages is None):
        raise ValueError(f"it needs either `prompt` or `messages`, and has {', '.join(fields)[:200] or 'no field'}")
    if api == "completions" and known.messages:
        raise ValueError("`messages` cannot go to --api completions")
    if api == "chat" and known.prompt:
        if not isinstance(known.prompt, str):
            raise ValueError("token ids cannot go to --api chat")
        del fields["prompt"]
        return fields | as_prompt(known.prompt, api)
    return fields


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
