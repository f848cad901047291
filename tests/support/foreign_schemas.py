"""The schemas of other projects' kinds."""

import json
from pathlib import Path

from jsonschema import Draft7Validator


def closed(schema):
    """As `kubectl apply` is, which refuses a field that the schema lacks."""
    is_struct = schema.get("type") == "object" and schema.get("properties")
    return {"additionalProperties": False} | schema if is_struct else schema


SCHEMAS = json.loads((Path(__file__).parents[1] / "operator/schemas/foreign.json").read_text(), object_hook=closed)


def mistakes(manifest):
    validator = Draft7Validator(SCHEMAS[f"{manifest['apiVersion']} {manifest['kind']}"])
    return [error.message for error in validator.iter_errors(manifest["spec"])]
