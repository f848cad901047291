"""Grammars for tests, each with a judge that has nothing to do with either backend."""

import json
import re

import jsonschema

from splitserve.protocol.requests import Grammar

BACKENDS = ["llguidance", "xgrammar"]

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 8},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "toys": {"type": "array", "items": {"$ref": "#/$defs/toy"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "legs", "toys"],
    "additionalProperties": False,
    "$defs": {"toy": {"enum": ["ball", 'a "bone"', None]}},
}


def json_grammar(source, kind="json_schema", **fields):
    return Grammar(kind=kind, source=json.dumps(source), **fields)


def nested_choices(depth):
    """Its size doubles with each level. xgrammar takes most of a minute over ten."""
    if not depth:
        return {"type": "integer"}
    inner = nested_choices(depth - 1)
    return {
        "oneOf": [
            {"type": "array", "items": inner},
            {"type": "object", "properties": {"v": inner}, "required": ["v"]},
        ]
    }


def check_pet(text):
    jsonschema.validate(json.loads(text), PET)


def check_serial(text):
    assert re.fullmatch("BEGIN[a-f]{60}é🦩END", text)


def check_brackets(text):
    opening, closing = re.fullmatch(r"[a-z]{30}(\(+)[0-9](\)+)", text).groups()
    assert len(opening) == len(closing)


def check_call(text):
    check_pet(re.fullmatch(r"(?s)<\|im_start\|>adopt\n(.*)\n</call>", text)[1])


CALL = {
    "type": "tag",
    "begin": "<|im_start|>adopt\n",
    "content": {"type": "json_schema", "json_schema": PET},
    "end": "\n</call>",
}
JUDGED = [
    (json_grammar(PET), check_pet),
    (Grammar(kind="regex", source="BEGIN[a-f]{60}é🦩END"), check_serial),
    (Grammar(kind="ebnf", source='root ::= [a-z]{30} nest\nnest ::= "(" (nest | [0-9]) ")"'), check_brackets),
    (json_grammar({"format": CALL}, "structural_tag"), check_call),
]
