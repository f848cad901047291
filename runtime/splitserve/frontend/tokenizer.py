"""Text to tokens, with the files that an engine sent. transformers takes seconds to import, so that comes late."""

import inspect
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from splitserve.errors import StartupError
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.query import Chat

_TYPICAL_MAX_CHARS_PER_TOKEN = 8


def import_auto_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer


class Tokenizer:
    """Several threads may use it at once: it changes no setting after it is made."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        if self.backend.get_vocab_size() <= len(pretrained.all_special_tokens):
            # For some families transformers makes up an empty tokenizer when it finds no files.
            raise ValueError("its files hold no vocabulary")
        self.backend.no_truncation()
        self.backend.no_padding()
        # These would reach transformers as arguments, and one of them replaces the template itself.
        self._reserved_variables = {"messages", *inspect.signature(type(pretrained).apply_chat_template).parameters}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Tokenizer":
        try:
            with tempfile.TemporaryDirectory(prefix="splitserve-tokenizer-") as folder:
                for name, content in files.items():
                    (Path(folder) / Path(name).name).write_bytes(content)
                auto = import_auto_tokenizer()
                return cls(auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False))
        except Exception as error:  # transformers and tokenizers raise every kind for a damaged file
            raise StartupError(
                f"cannot load the tokenizer ({_one_line(error)}); give --tokenizer-path or --skip-tokenizer-init"
            ) from None

    def check_chat_template(self) -> None:
        """Raise unless the template compiles. Whether it likes a conversation is each request's own affair."""
        try:
            self._pretrained.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template: line {error.lineno}: {_one_line(error)}") from None
        except Exception:
            return

    def encode(self, prompt: str | Chat, field: str, max_tokens: int) -> list[int]:
        is_chat = isinstance(prompt, Chat)
        text = self._render(prompt) if isinstance(prompt, Chat) else prompt
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRequestError(field, "holds a lone surrogate, which is not text") from None
        self._refuse_far_too_long(text, field, max_tokens)
        # A chat template writes the special tokens itself.
        return self._encode(text, add_special_tokens=not is_chat) if text else []

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch calls let go of the GIL.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _refuse_far_too_long(self, text: str, field: str, max_tokens: int) -> None:
        """Tokenizing takes about a hundred times the text's memory, so judge a huge text by its beginning."""
        num_chars = 2 * max_tokens * _TYPICAL_MAX_CHARS_PER_TOKEN
        while num_chars < len(text):
            if len(self._encode(text[:num_chars], add_special_tokens=False)) > 2 * max_tokens:
                raise BadRequestError(
                    field, f"{len(text)} characters are far more than the limit of {max_tokens} tokens"
                )
            num_chars *= 2

    def _render(self, chat: Chat) -> str:
        if not self._pretrained.chat_template:
            raise BadRequestError("messages", "the model has no chat template; start it with --chat-template")
        if reserved := self._reserved_variables & chat.template_variables.keys():
            raise BadRequestError("chat_template_kwargs", f"{min(reserved)!r} is not a variable that may be set")
        try:
            text: str = self._pretrained.apply_chat_template(  # in Jinja's immutable sandbox
                chat.messages,
                tokenize=False,
                add_generation_prompt=not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.template_variables,
            )
        except Exception as error:  # a template is a program, and fails on input that it dislikes in any way
            raise BadRequestError("messages", f"the chat template refused them: {_one_line(error)}") from None
        return text


def _one_line(error: Exception) -> str:
    return textwrap.shorten(str(error)[:1000], 200, placeholder="...") or type(error).__name__
