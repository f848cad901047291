"""What each backend lets an answer say, on a vocabulary of single bytes and a few longer tokens."""

import functools
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from grammar_cases import BACKENDS, JUDGED, json_grammar
from splitserve.guidance import matching
from splitserve.guidance.backends import create_backend
from splitserve.guidance.errors import GuideError
from splitserve.guidance.formats import read_format
from splitserve.guidance.matching import TokenMasks, load_grammar, marker_ids_of
from splitserve.guidance.vocabulary import Vocabulary
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.requests import Grammar

END, CALLS, OTHER_SPECIAL, THINK_END, OTHER_END, PADDING = range(255, 261)
SPELLINGS = [bytes([byte]) for byte in range(255)] + [b"", b"[CALLS]", b"<|user|>", b"</think>", b"", b""]
VOCABULARY = Vocabulary(SPELLINGS, special_ids=[END, CALLS, OTHER_SPECIAL], end_ids=[END, OTHER_END])
INTEGER, STRING, BOOLEAN = ({"type": name} for name in ("integer", "string", "boolean"))
WEIGHTS = [12 if byte in b'"]})' else 3 if byte in b",\\ab" else 1 if byte < 128 else 0.02 for byte in range(255)]

backend_of = functools.cache(lambda options: create_backend(options, VOCABULARY))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def compiled(backend, grammar, **options):
    engine, root = backend_of(GuidanceOptions(grammar_backend=backend, **options)), read_format(grammar)
    loaded = load_grammar(engine, TokenMasks(VOCABULARY), engine.compile(root), marker_ids_of(root, VOCABULARY))
    allowed(loaded.start())
    return replace(loaded, after_token_id=grammar.after_token_id)


def allowed(matcher):
    mask = np.full(-(-len(SPELLINGS) // 32), -1, np.int32)
    matcher.fill_mask(mask)
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(SPELLINGS)]).tolist())


def matches(grammar, *pieces):
    """Whether the masks lead through these texts and token ids to an end."""
    matcher = grammar.start()
    for token_id in [each for piece in pieces for each in (piece.encode() if isinstance(piece, str) else [piece])]:
        if token_id not in allowed(matcher):
            return False
        matcher.accept([token_id])
    return END in allowed(matcher)


def random_texts(grammar, count=25):
    generator, texts = random.Random(0), []
    for _ in range(10 * count):
        matcher, text = grammar.start(), b""
        while len(text) < 300:
            ids = sorted(allowed(matcher))
            (token_id,) = generator.choices(ids, [WEIGHTS[each] if each < 255 else 5 for each in ids])
            if token_id in VOCABULARY.end_ids:
                texts.append(text.decode())
                break
            matcher.accept([token_id])
            text += SPELLINGS[token_id]
        if len(texts) == count:
            return texts
    raise AssertionError("too few answers came to an end")


def structural(format_or_fields):
    return json_grammar(
        {"format": format_or_fields} if "type" in format_or_fields else format_or_fields, "structural_tag"
    )


def tag(begin, content=None, end=">"):
    return {
        "type": "tag",
        "begin": begin,
        "content": content or {"type": "json_schema", "json_schema": INTEGER},
        "end": end,
    }


@pytest.mark.parametrize(("grammar", "judge"), JUDGED, ids=[grammar.kind for grammar, _ in JUDGED])
def test_every_way_through_the_masks_satisfies_the_judge(backend, grammar, judge):
    for text in random_texts(compiled(backend, grammar)):
        judge(text)


ENFORCED = [
    {},
    INTEGER | {"minimum": -13, "exclusiveMaximum": 27},
    STRING | {"minLength": 2, "maxLength": 4},
    STRING | {"pattern": "^[^a]{3}$"},
    STRING | {"format": "uuid"},
    STRING | {"enum": ["a", 1]},
    {"minimum": 3},
    {"minItems": 2},
    {"type": "object", "minProperties": 1},
    {"const": 'a"é\n\\ %json {} /x/'},
    {"oneOf": [INTEGER, STRING]},
    {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    {"$ref": "#/components/a~1b", "components": {"a/b": {"minLength": 3}}},
    {"type": "object", "properties": {'"\\\n': BOOLEAN}, "required": ['"\\\n'], "additionalProperties": False},
]
ENFORCED_BY_LLGUIDANCE = [
    {"type": "number", "multipleOf": 0.5, "minimum": 0, "maximum": 9},
    STRING | {"pattern": "^a+$", "maxLength": 2},
    {"enum": ["a", "bbb"], "maxLength": 1},
    {"type": "object", "required": ["a"], "additionalProperties": BOOLEAN},
    {"type": "object", "patternProperties": {"^a$": BOOLEAN}, "additionalProperties": False},
    {"allOf": [INTEGER, {"minimum": 3}]},
    {"anyOf": [INTEGER, STRING], "type": "string"},
    {"$ref": "#/$defs/a", "minimum": 3, "$defs": {"a": INTEGER}},
]


@pytest.mark.parametrize("schema", ENFORCED + ENFORCED_BY_LLGUIDANCE, ids=json.dumps)
def test_a_keyword_is_enforced_or_refused(backend, schema):
    if backend == "xgrammar" and schema in ENFORCED_BY_LLGUIDANCE:
        with pytest.raises(GuideError, match="xgrammar does not enforce"):
            compiled(backend, json_grammar(schema))
        return
    for text in random_texts(compiled(backend, json_grammar(schema))):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (json_grammar({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (json_grammar({"not": INTEGER}), "not"),
        (json_grammar({"oneOf": [INTEGER, {"type": "number"}]}), "use anyOf"),
        (json_grammar(STRING | {"format": "teapot"}), "teapot"),
        (json_grammar({"$ref": "other.json"}), "other.json"),
        (json_grammar(False), "allows nothing"),
        (json_grammar([]), "Expected"),
        (Grammar(kind="json_schema", source="{"), "truncated"),
        (Grammar(kind="json_schema", source='{"items":' * 101 + "true" + "}" * 101), "more than 100 deep"),
        (Grammar(kind="json_schema", source="[" * 100_000), "more than 100 deep"),
        (Grammar(kind="regex", source="a\\"), "lone backslash"),
        (Grammar(kind="regex", source="a^b"), "lookaround"),
        (Grammar(kind="regex", source=r"[^\s\S]"), "no token can continue"),
        (Grammar(kind="ebnf", source="start: /a/"), "line 1.*expected a rule"),
        (Grammar(kind="ebnf", source='root ::= "a"\nroot ::= "b"'), "line 2.*twice"),
        (Grammar(kind="ebnf", source="root ::= absent"), "no rule is named 'absent'"),
        (Grammar(kind="ebnf", source='root ::= ("a"'), r"expected `\)`"),
        (Grammar(kind="ebnf", source="root ::= " + "(" * 5000), "nested more than"),
        (structural({}), "give either"),
        (structural({"structures": [{"begin": "<a", "schema": {}, "end": ""}], "triggers": ["<b"]}), "trigger '<b'"),
        (structural({"type": "triggered_tags", "tags": [tag("<a")], "triggers": ["<", "<a"]}), "2 triggers"),
        (structural({"type": "sequence", "elements": [{"type": "any_text"}, tag("<a")]}), "nothing would end"),
        (structural({"type": "any_text", "excludes": ["a"]}), "excludes"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(backend, grammar, cause):
    with pytest.raises(GuideError, match=cause):
        compiled(backend, grammar)


@pytest.mark.parametrize("pattern", ["", "^a/b\n$", r"[\w-]+\/\d", '"/ | /x', "a*?b", "é[α-ω]{2}🦩", "a\nstart: b"])
def test_a_regex_means_what_it_does_to_python(backend, pattern):
    for text in random_texts(compiled(backend, Grammar(kind="regex", source=pattern))):
        assert re.fullmatch(pattern, text, re.ASCII)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= "a" # one\n  | "\\u00e9\\n\\"/" | ""', ["a", 'é\n"/', ""], ["b"]),
        ('root ::= start "s"\nstart ::= [a-z]+', ["cats"], ["cat", "s"]),
        (r"root ::= [^a-c\]]{2,3} [&~/-]?", ["dé", "\n\n\n-", "dd&"], ["d]", "da", "dddd"]),
        ('root ::= "[" (root (ws "," root)*)? "]"\nws ::= " "*', ["[]", "[[],[[]] ,[]]"], ["[[]", "[,]"]),
    ],
)
def test_ebnf(backend, source, good, bad):
    grammar = compiled(backend, Grammar(kind="ebnf", source=source))
    assert [text for text in good + bad if matches(grammar, text)] == good


TAGS = [tag("<a="), tag("<ab=", end="\n>")]
TRIGGERED = {"type": "triggered_tags", "triggers": ["<a"], "tags": TAGS}
SEPARATED = {"type": "tags_with_separator", "tags": TAGS, "separator": "\n"}
ODD = '" %json {} /\\\x7f\n<[2]>'


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (
            {"structures": [{"begin": "<f>", "schema": BOOLEAN, "end": "</f>"}], "triggers": ["<f"]},
            ["", "<<", "so <f>true</f> and <f>false</f>."],
            ["<f>1</f>", "<fa", "<f>true", "<f>true</f><f"],
        ),
        (TRIGGERED | {"at_least_one": True}, ["<a=1>", "<ab=1\n> so <a=2>."], ["", "so <a=1>"]),
        (TRIGGERED | {"stop_after_first": True}, ["", "so", "so <a=1>"], ["<a=1>.", "<a=1><a=2>"]),
        (TRIGGERED | {"at_least_one": True, "stop_after_first": True}, ["<a=1>"], ["", " <a=1>", "<a=1> "]),
        (SEPARATED, ["", "<a=1>\n<ab=2\n>"], ["<a=1><a=2>", "<a=1>\n", "so"]),
        (SEPARATED | {"at_least_one": True, "stop_after_first": True}, ["<a=1>"], ["", "<a=1>\n<a=2>"]),
        (
            {"type": "sequence", "elements": [SEPARATED, {"type": "const_string", "value": "\n<end>"}]},
            ["<a=1>\n<end>", "<a=1>\n<a=2>\n<end>"],
            ["<a=1>"],
        ),
        (tag("<t>", {"type": "any_text"}, "</t>"), ["<t></t>", "<t>a</b\n</t>"], ["<t>a", "<t></t>a</t>"]),
        (
            {
                "type": "or",
                "elements": [{"type": "regex", "pattern": "a+"}, {"type": "grammar", "grammar": 'root ::= "b"'}],
            },
            ["aa", "b"],
            ["ab"],
        ),
        (TRIGGERED | {"triggers": [ODD[:9]], "tags": [tag(ODD, end=ODD)]}, [f"so {ODD}1{ODD}"], [f"{ODD}1"]),
    ],
)
def test_structural_tags(backend, form, good, bad):
    grammar = compiled(backend, structural(form))
    assert [text for text in good + bad if matches(grammar, text)] == good


def test_a_special_token_is_allowed_only_where_a_marker_has_it(backend):
    calls = compiled(backend, structural(TRIGGERED | {"triggers": ["[CALLS]"], "tags": [tag("[CALLS] ")]}))
    for marker in (CALLS, "[CALLS]"):
        assert matches(calls, "so", marker, " 1>")
        assert not matches(calls, "so", marker, " no")
    assert set(range(END, PADDING + 1)) & allowed(calls.start()) == {END, CALLS, THINK_END, OTHER_END}
    anything = compiled(backend, Grammar(kind="regex", source=".*"))
    assert set(range(END, PADDING + 1)) & allowed(anything.start()) == {END, THINK_END, OTHER_END}


def test_only_end_tokens_follow_a_match_or_an_end(backend):
    matcher = compiled(backend, Grammar(kind="regex", source="ab?")).start()
    matcher.accept(b"a")
    assert allowed(matcher) == {ord("b"), END, OTHER_END}
    for token_id in (OTHER_END, END):
        matcher.accept([token_id])
        assert allowed(matcher) == {END, OTHER_END}
    with pytest.raises(GuideError, match="does not match"):
        compiled(backend, Grammar(kind="regex", source="ab?")).start().accept(b"b")


def test_an_answer_whose_tokens_grow_ever_slower_is_ended(monkeypatch):
    monkeypatch.setattr(matching, "MAX_TOKEN_CPU_S", 0.02)
    ambiguous = Grammar(kind="ebnf", source="root ::= root root root | root root | [a-z]")
    with pytest.raises(GuideError, match="less ambiguous"):
        matches(compiled("xgrammar", ambiguous), "a" * 2000)


def test_reasoning_is_free_but_cannot_end_the_answer(backend):
    grammar = compiled(backend, Grammar(kind="regex", source="a", after_token_id=THINK_END))
    assert matches(grammar, "any", OTHER_SPECIAL, THINK_END, "a")
    assert not matches(grammar, "a")
    assert not matches(grammar, THINK_END, THINK_END, "a")


def test_any_object_may_have_members(backend):
    assert matches(compiled(backend, json_grammar({"type": "object"})), '{"a": [1, {"b": null}], "c": "\\n"}')


def test_whitespace_in_json_is_bounded(backend):
    schema = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
    texts = [
        '{"a":1,"b":2}',
        '{"a": 1, "b": 2}',
        "{\n" + " " * 31 + '"a": 1\n}',
        "{" + " " * 33 + '"a":1}',
        "{} ",
        " {}",
    ]
    for grammar in (json_grammar(schema), structural({"type": "json_schema", "json_schema": schema})):
        assert [text for text in texts if matches(compiled(backend, grammar), text)] == texts[:3]
        one_line = compiled(backend, grammar, constrained_json_disable_any_whitespace=True)
        assert [text for text in texts if matches(one_line, text)] == [texts[1]]
        spaces = compiled("llguidance", grammar, constrained_json_whitespace_pattern=" ?")
        assert [text for text in texts if matches(spaces, text)] == texts[:2]
