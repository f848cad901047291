"""xgrammar skips the keywords of a schema that it cannot enforce. Each of those is rewritten here, or refused."""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from splitserve.guidance.errors import GuideError
from splitserve.protocol.structures import Schema

KEYWORDS_BY_TYPE = {
    "object": {"properties", "additionalProperties", "required", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}
SOLITARY = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}  # xgrammar reads nothing beside one of these
UNSUPPORTED = {"multipleOf", "patternProperties", "additionalItems"}
CONSTRAINTS = SOLITARY.union({"type"}, *KEYWORDS_BY_TYPE.values())


def enforceable(schema: Schema) -> Schema:
    """For a schema that llguidance takes, and that therefore is well-formed and has no other keywords."""
    root = copy.deepcopy(schema)
    pending, seen = [root], set()
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            _check(node)
            _rewrite(node)
            pending += _subschemas(node, root)
    return root


def _check(node: dict[str, Any]) -> None:
    if unsupported := node.keys() & UNSUPPORTED:
        _refuse(min(unsupported))
    for keyword in sorted(node.keys() & SOLITARY):
        if others := node.keys() & CONSTRAINTS - {keyword, "type" if keyword in ("enum", "const") else keyword}:
            _refuse(f"{min(others)} beside {keyword}")
    if len(node.get("allOf", ())) > 1:
        _refuse("allOf with several schemas")
    if ("pattern" in node) + ("format" in node) + ("minLength" in node or "maxLength" in node) > 1:
        _refuse("more than one of pattern, format and a string's length")
    if missing := set(node.get("required", ())) - set(node.get("properties", ())):
        _refuse(f"the required {min(missing)!r:.100}, which is not among the properties")


def _rewrite(node: dict[str, Any]) -> None:
    if types := [name for name, keywords in KEYWORDS_BY_TYPE.items() if node.keys() & keywords]:
        node.setdefault("type", types)
    # It allows only the members that a schema lists, which may be fewer than the minimum.
    if node.get("minItems", 0) > len(node.get("prefixItems", ())):
        node.setdefault("items", True)
    if node.get("minProperties", 0) > len(node.get("properties", ())):
        node.setdefault("additionalProperties", True)


def _subschemas(node: dict[str, Any], root: Any) -> Iterator[Any]:
    yield from (node.get("items"), node.get("additionalProperties"), *node.get("properties", {}).values())
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        yield from node.get(keyword, ())
    if (reference := node.get("$ref", "#")) != "#":
        if not reference.startswith("#/"):
            _refuse("a $ref that does not start with #/")
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        yield root


def _refuse(what: str) -> NoReturn:
    raise GuideError(f"xgrammar does not enforce {what}; --grammar-backend llguidance does")
