"""What a load asks: made-up conversations of known shapes."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
Api = Literal["chat", "completions"]
# The fields of each turn's request. Its `prompt` or `messages` goes on from the turns and answers before it.
Conversation = Sequence[Json]

# Text suits every server, where token ids do not. After a space, each of these is one token in common vocabularies.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work government number night point home water room mother area
    money story fact month lot right study book eye job word business issue side kind head house service friend father
    power hour game line end member law car city name team minute idea body back face level office door health person
    art war history party result change morning reason research girl moment air teacher force food music market table
    light road river paper land field tree fire wind rain stone glass window garden bird horse ship train star color
"""
WORDS = _WORDS.split()


class Span(NamedTuple):
    """A length that is drawn evenly, both ends included."""

    low: int
    high: int


@dataclass(frozen=True)
class Shape:
    api: Api
    prompt_tokens: Span  # of each turn, besides the prefix
    output_tokens: Span
    prefix_tokens: int = 0
    num_prefixes: int = 1
    num_turns: int = 1


def made_up(shape: Shape, seed: int, run_index: int) -> Iterator[Conversation]:
    """Every run has the same lengths and other words, so none finds an earlier one's prompts in a cache."""
    lengths, words = random.Random(f"lengths {seed}"), random.Random(f"words {seed} {run_index}")

    def text(num_words: int) -> str:
        return " ".join(words.choices(WORDS, k=num_words))

    def turn(prefix: str) -> Json:
        fields = {"max_tokens": lengths.randint(*shape.output_tokens), "ignore_eos": True}
        prompt = f"{prefix} {text(lengths.randint(*shape.prompt_tokens))}"
        return fields | as_prompt(prompt.lstrip() if shape.api == "chat" else prompt, shape.api)

    for prefix in itertools.cycle([text(shape.prefix_tokens) for _ in range(shape.num_prefixes)]):
        yield [turn("" if index else prefix) for index in range(shape.num_turns)]


def as_prompt(text: str, api: Api) -> Json:
    return {"messages": [{"role": "user", "content": text}]} if api == "chat" else {"prompt": text}


def following(before: Json, answer: str, turn: Json) -> Json:
    """The request for `turn`, after the request `before` got `answer`."""
    if "messages" in turn:
        return turn | {"messages": [*before["messages"], {"role": "assistant", "content": answer}, *turn["messages"]]}
    return turn | {"prompt": before["prompt"] + answer + turn["prompt"]}
