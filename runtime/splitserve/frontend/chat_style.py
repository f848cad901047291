"""How one model chats: its template, and the formats of its reasoning and its calls."""

import dataclasses

import msgspec

from splitserve.frontend.chat import Chat
from splitserve.frontend.chat_template import ChatTemplate
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.parsers.formats import ReasoningFormat, choose_reasoning_format, choose_tool_format
from splitserve.frontend.parsers.parser import Layout
from splitserve.frontend.query import Query
from splitserve.frontend.shaping import GRAMMAR_KINDS, grammar_of
from splitserve.frontend.tokenizer import TemplateError, Tokenizer
from splitserve.frontend.tool_grammar import tool_grammar
from splitserve.options import FrontendOptions
from splitserve.protocol.requests import Grammar, NamedProcessor
from splitserve.scheduler.validation import MAX_LOGIT_BIAS


class ChatStyle:
    def __init__(self, tokenizer: Tokenizer, options: FrontendOptions) -> None:
        self._tokenizer = tokenizer
        self._tools = choose_tool_format(options.tool_call_parser, tokenizer.chat_template)
        self._reasoning = choose_reasoning_format(options.reasoning_parser, tokenizer.chat_template)
        self._template = ChatTemplate(tokenizer, self._tools, is_format_given=options.tool_call_parser is not None)
        self.reasoning_end_id = tokenizer.marker_id(self._reasoning.end) if self._reasoning else None

    def settle(self, query: Query, max_tokens: int) -> tuple[Query, list[int]]:
        """The query with all that steers its answer and tells how to read it, and the ids of its prompt."""
        chat, field = query.prompt, query.names.prompt
        assert isinstance(chat, Chat)
        try:
            prompt = self._template.render(chat)
        except TemplateError as error:
            raise BadRequestError(field, str(error)) from None
        own_grammar = grammar_of(query)
        call_grammar = tool_grammar(chat.tools, self._tools.spelling, own_grammar)
        grammar, is_reasoning, reasoning_end_id = call_grammar or own_grammar, False, None
        if self._reasoning:
            # A client's grammar that writes the end of the reasoning describes the reasoning too.
            is_covered = grammar is not None and not call_grammar and self._reasoning.end in grammar.source
            has_grammar = grammar is not None and not is_covered
            prompt, is_reasoning = self._settle_reasoning(chat, prompt, self._reasoning, has_grammar)
            reasoning_end_id = self.reasoning_end_id if is_reasoning and not is_covered else None
        schemas = {tool.name: tool.parameters or {} for tool in chat.tools.callable}
        layout = Layout(
            reasoning=self._reasoning,
            starts_in_reasoning=is_reasoning,
            separates_reasoning=chat.separates_reasoning,
            tools=self._tools if schemas else None,
            schemas=schemas,
            has_call_grammar=call_grammar is not None,
        )
        if call_grammar:
            query = _with_grammar(query, call_grammar)
        elif chat.tools.offered and not schemas:
            query = self._without_calls(query)
        if self._reasoning and chat.reasoning_budget is not None:
            query = self._with_budget(query, self._reasoning, chat.reasoning_budget)
        marker_ids = frozenset(each for each in map(self._tokenizer.marker_id, layout.markers) if each is not None)
        query = dataclasses.replace(query, layout=layout, kept_token_ids=marker_ids, reasoning_end_id=reasoning_end_id)
        # A chat template writes the special tokens itself.
        return query, self._tokenizer.encode(prompt, field, max_tokens, add_special_tokens=False)

    def _without_calls(self, query: Query) -> Query:
        """The prompt then has no tools, but calls earlier in the chat may tempt the model all the same."""
        token_id = self._tokenizer.marker_id(self._tools.spelling.opening)
        if token_id is None:
            return query
        sampling = msgspec.structs.replace(
            query.sampling, logit_bias=query.sampling.logit_bias | {token_id: -MAX_LOGIT_BIAS}
        )
        return dataclasses.replace(query, sampling=sampling)

    def _with_budget(self, query: Query, markers: ReasoningFormat, num_tokens: int) -> Query:
        field, start_id = "thinking.budget_tokens", self._tokenizer.marker_id(markers.start)
        if start_id is None or self.reasoning_end_id is None:
            raise BadRequestError(field, f"needs {markers.start} and {markers.end} to be one token each; leave it out")
        if query.serving.processor is not None:
            raise BadRequestError(field, "cannot be combined with custom_logit_processor")
        params = {"thinking_budget": num_tokens, "start_token_id": start_id, "end_token_id": self.reasoning_end_id}
        processor = NamedProcessor(name="thinking_budget", params=params, is_part_of_api=True)
        return dataclasses.replace(query, processor=processor)

    def _settle_reasoning(
        self, chat: Chat, prompt: str, markers: ReasoningFormat, has_grammar: bool
    ) -> tuple[str, bool]:
        """The prompt, and whether the answer starts inside the reasoning.

        A grammar waits for the token that ends the reasoning, so under a grammar the model cannot be left the choice:
        the prompt opens the reasoning, or else there is none.
        """
        if chat.continue_final_message:
            begun = chat.messages[-1].content
            is_written, is_closed = begun.rfind(markers.start) > begun.rfind(markers.end), True
        else:
            is_written, is_closed = (prompt.rstrip().endswith(marker) for marker in (markers.start, markers.end))
        is_open = is_written or (markers.is_implied and not is_closed)
        if chat.wants_reasoning is False or (has_grammar and self.reasoning_end_id is None):
            closing = f"{'' if is_written else markers.start}\n{markers.end}\n\n"
            return prompt + (closing if is_open else ""), False
        needs_start = is_open and not is_written and chat.reasoning_budget is not None  # a budget counts from there
        if needs_start or (has_grammar and not (is_open or is_closed) and self._template.is_switched_to_think(chat)):
            return f"{prompt}{markers.start}\n", True
        return prompt, is_open


def _with_grammar(query: Query, grammar: Grammar) -> Query:
    """The grammar of the calls has taken in the client's own."""
    sampling = msgspec.structs.replace(query.sampling, **dict.fromkeys(GRAMMAR_KINDS))
    names = dataclasses.replace(query.names, grammar="tools")
    return dataclasses.replace(query, sampling=sampling, grammar=grammar, names=names)
