"""What all the resource's models are made of.

A rule that spans fields is written twice, side by side: in CEL for the API server, and in Python for files.
"""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

DURATION_PATTERN = "^([1-9][0-9]{0,1}h)?([1-9][0-9]{0,3}m)?([1-9][0-9]{0,4}s)?$"
DURATION_ADVICE = "must be a duration like 90s, 10m or 1h30m"
MAX_REPLICAS = 1000

Text = Annotated[str, Field(min_length=1, max_length=1024)]
Replicas = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]
# Checked by the runtime's option model or by the API server, so that the CRD holds no copy of their schemas.
Opaque = dict[str, Any]


def cel(rule: str, message: str) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message}]}


def seconds_of(duration: str) -> int:
    return sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)(.)", duration))


def _checked_duration(duration: str) -> str:
    if not re.fullmatch(DURATION_PATTERN, duration):
        raise ValueError(f"{duration!r} {DURATION_ADVICE}")
    return duration


Duration = Annotated[Text, AfterValidator(_checked_duration)]
DURATION_RULE = cel(f"self.matches('{DURATION_PATTERN}')", DURATION_ADVICE)


class Schema(BaseModel):
    """As strict as the API server, so that a file which works with `up` also works with `kubectl apply`."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    def to_json(self) -> dict[str, Any]:
        """Without defaults, so that a field added in a later release changes no existing revision's hash."""
        return self.model_dump(by_alias=True, exclude_defaults=True)
