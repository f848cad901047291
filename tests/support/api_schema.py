"""An OpenAPI document of the HTTP API, made from the structs that read its bodies, and safe bodies to send."""

import functools
import json
from typing import Any, NamedTuple

import msgspec

from splitserve.api import anthropic_requests, information, openai_requests, pooling, responses_requests, tokens
from splitserve.frontend import adapters, control, native, score, sessions, trainer_groups, weight_updates
from splitserve.frontend.pooling import EncodeFields, RerankFields, RidField
from splitserve.frontend.sampling import SamplingParams
from splitserve.frontend.serving import ServingFields
from splitserve.options import RequestLogOptions

MAX_CHANGED_FIELDS = 3  # with more, nearly every request is refused for the first

# Fields that name a host, a URL, a path or a repository. No generated request may have one.
PLACES = frozenset(
    {"bootstrap_host", "bootstrap_port", "master_address", "master_port", "image_data", "image_url", "source", "url"}
    | {"model_path", "lora_path", "revision", "output_dir", "dump_requests_folder", "crash_dump_folder", "$ref"}
)
TOKEN_LIMITS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens")
EXTREMES = {  # after a plain value
    "integer": [1, 2**31 - 1, 2**64, -(2**63) - 1],
    "number": [1, 5e-324, -1e308, "nan"],
    "string": ["a", "", "\0\r\n\U0010ffff"],
    "object": [{}, {"": 2**64}, {str(2**64): 1}],
}


class Route(NamedTuple):
    sound_body: dict[str, Any]  # generated fields are laid over it
    structs: list[type]


class Generate(native.GenerateFields):
    """With the types of what the route reads in a second pass."""

    sampling_params: SamplingParams | None = None
    input_embeds: list[list[float]] | None = None


CHAT = {"messages": [{"role": "user", "content": "ba"}], "max_tokens": 2}
TOOL = {"name": "ring", "parameters": {"type": "object"}}
ROUTES = {
    "/generate": Route({"text": "ba", "sampling_params": {"max_new_tokens": 2}}, [Generate, ServingFields]),
    "/v1/completions": Route({"prompt": "ba", "max_tokens": 2}, [openai_requests.CompletionFields, ServingFields]),
    "/v1/chat/completions": Route(CHAT | {"tools": [{"function": TOOL}]}, [openai_requests.ChatFields, ServingFields]),
    "/v1/messages": Route(CHAT, [anthropic_requests.MessageFields]),
    "/v1/responses": Route({"input": "ba", "max_output_tokens": 2}, [responses_requests.ResponseFields]),
    "/v1/score": Route({"query": "ba", "items": ["da"], "label_token_ids": [5]}, [score.ScoreFields]),
    "/v1/tokenize": Route({"prompt": "ba"}, [tokens.TokenizeFields]),
    "/v1/detokenize": Route({"tokens": [5]}, [tokens.DetokenizeFields]),
    "/v1/messages/count_tokens": Route(CHAT, [anthropic_requests.MessageFields]),
    "/v1/responses/input_tokens": Route({"input": "ba"}, [responses_requests.ResponseFields]),
    "/v1/embeddings": Route({"input": "ba"}, [pooling.EmbeddingFields]),
    "/v1/classify": Route({"input": "ba"}, [pooling.InputFields]),
    "/v1/rerank": Route({"query": "ba", "documents": ["da"]}, [RerankFields]),
    "/encode": Route({"text": "ba"}, [EncodeFields, RidField]),
    "/open_session": Route({"capacity_of_str_len": 1}, [sessions.OpenFields]),
    "/close_session": Route({"session_id": "a"}, [sessions.CloseFields]),
    "/flush_cache": Route({}, [control.FlushFields]),
    "/abort_request": Route({"rid": "a"}, [control.AbortFields]),
    "/pause_generation": Route({}, [control.PauseFields]),
    "/release_memory_occupation": Route({}, [control.ReleaseFields]),
    "/resume_memory_occupation": Route({}, [control.ResumeFields]),
    "/slow_down": Route({}, [control.SlowDownFields]),
    "/set_internal_state": Route({"server_args": {}}, [control.SettingsFields]),
    "/configure_logging": Route({}, [RequestLogOptions]),
    "/update_weight_version": Route({"new_version": "a"}, [weight_updates.VersionFields]),
    "/get_weights_by_name": Route({"name": "lm_head.weight"}, [weight_updates.ReadFields]),
    "/unload_lora_adapter": Route({"lora_name": "a"}, [adapters.UnloadFields]),
    "/update_weights_from_distributed": Route(
        {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]]}, [trainer_groups.BroadcastFields]
    ),
    "/destroy_weights_update_group": Route({}, [trainer_groups.GroupFields]),
}


@functools.cache
def openapi_document():
    structs = list({struct: None for route in ROUTES.values() for struct in route.structs})
    references, components = msgspec.json.schema_components(structs, ref_template="#/components/schemas/{name}")
    for schema in components.values():
        schema["properties"] = {name: each for name, each in schema["properties"].items() if name not in PLACES}
        schema["required"] = [name for name in schema["required"] if name not in PLACES]
        schema["additionalProperties"] = False
        if len(schema["properties"]) > 10:
            schema["maxProperties"] = MAX_CHANGED_FIELDS
    fields_of = {
        struct: components[reference["$ref"].rpartition("/")[2]]["properties"]
        for struct, reference in zip(structs, references, strict=True)
    }
    paths = {path: {"post": _operation([fields_of[each] for each in route.structs])} for path, route in ROUTES.items()}
    (load_fields,) = msgspec.json.schema(information.LoadsFields)["$defs"].values()
    parameters = [{"name": name, "in": "query", "schema": each} for name, each in load_fields["properties"].items()]
    paths["/v1/loads"] = {"get": {"parameters": parameters, "responses": {}}}
    document = {"openapi": "3.1.0", "info": {"title": "Splitserve", "version": "0"}, "paths": paths}
    text = msgspec.json.encode(document | {"components": {"schemas": components}})
    return msgspec.json.decode(text.replace(rb"\\A", b"^").replace(rb"\\Z", b"$"))  # JSON Schema's anchors


def _operation(field_sets):
    properties = {name: schema for fields in field_sets for name, schema in fields.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    schema |= {"minProperties": 1, "maxProperties": MAX_CHANGED_FIELDS}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}, "responses": {}}


@functools.cache
def extreme_fields():
    """By route: objects in which one value, at any depth, is extreme. A shared field is tried on one route."""
    document, seen, by_path = openapi_document(), [], {}
    for path in ROUTES:
        fields = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        new = [field for field in fields.items() if field not in seen]
        by_path[path] = [{name: value} for name, schema in new for value in _values_of(schema)[1:]]
        seen += new
    return by_path


def _values_of(schema):
    """A plain value, and then the extreme ones."""
    match schema:
        case {"$ref": reference}:
            return _values_of(openapi_document()["components"]["schemas"][reference.rpartition("/")[2]])
        case {"anyOf": options}:
            values = list(map(_values_of, options))
            return [values[0][0], *(value for each in values for value in each[1:])]
        case {"enum": choices}:
            return choices[:1]
        case {"items": items}:
            return [[value] for value in _values_of(items)]
        case {"properties": fields}:
            plain = {name: _values_of(fields[name])[0] for name in schema["required"]}
            return [plain, *(plain | {name: value} for name in fields for value in _values_of(fields[name])[1:])]
    return EXTREMES.get(schema.get("type"), [None])


def body_of(path, generated):
    """The generated fields over a sound body, so that they are all that can be wrong with it."""
    if isinstance(generated, bytes):
        return generated.replace(b'"', b"")  # and so it names no place
    if isinstance(generated, dict):
        sound = ROUTES[path].sound_body
        shared = (name for name in sound if isinstance(sound[name], dict) and isinstance(generated.get(name), dict))
        generated = sound | generated | {name: sound[name] | generated[name] for name in shared}
    return json.dumps(tamed(generated))


def tamed(value, key=None):
    """With no place and no long answer. The document has no place, but a free object or a violation may hold any."""
    match value:
        case dict():
            return {name: tamed(item, name) for name, item in value.items() if name not in PLACES}
        case list():
            return list(map(tamed, value))
        case str() if "://" in value or "$ref" in value:
            return ""
        case None | int() | float() if key in TOKEN_LIMITS and (value is None or 8 < value < 2**16):
            return 8
    return value
