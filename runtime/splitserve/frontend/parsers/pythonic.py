"""The format of Llama 4 and the small Llama 3.2 models: `[pour(ml=250), ring()]`. It is parsed, never run."""

import ast
import json
import warnings

from splitserve.frontend.parsers.calls import CallReader, parse_json
from splitserve.frontend.parsers.scanner import Reading, Scanner, Sink

PYTHON_START, PYTHON_END = "<|python_start|>", "<|python_end|>"


def read_pythonic(reader: CallReader) -> Reading[None]:
    scanner = reader.scanner
    if not (yield from scanner.token("[")):
        return
    while (name := (yield from reader.tool_name())) and (yield from scanner.accept("(")):
        parts: list[str] = []
        if not (yield from _rest_of_call(scanner, parts.append)) or not (arguments := _as_json("".join(parts))):
            return
        reader.begin_call(name)
        reader.write_arguments(arguments)
        yield from reader.markup(",")
        if (yield from reader.markup("]")):
            return


def _rest_of_call(scanner: Scanner, sink: Sink) -> Reading[bool]:
    depth, quote = 1, ""
    while depth and (stop := (yield from scanner.until((quote, "\\") if quote else ("(", ")", "'", '"'), sink))):
        sink((yield from scanner.accept(stop)))
        if stop == "\\":
            sink((yield from scanner.accept((yield from scanner.peek()))))
        elif stop in "()":
            depth += 1 if stop == "(" else -1
        else:
            quote = "" if quote else stop
    return depth == 0


def _as_json(source: str) -> str | None:
    """`source` is what follows the opening parenthesis."""
    if source.startswith("**") and isinstance(parse_json(source[2:-1]), dict):
        return source[2:-1]  # which is what a grammar makes the model write
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape in a string would be logged
            call = ast.parse(f"tool({source}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            return None
        arguments = {item.arg: ast.literal_eval(_JsonWords().visit(item.value)) for item in call.keywords}
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape can make a lone surrogate
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return None
    return text


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(parse_json(node.id)) if node.id in ("true", "false", "null") else node
