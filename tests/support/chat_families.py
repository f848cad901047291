"""Tiny models that chat in the formats of the Qwen, Llama, Mistral and DeepSeek families.

The templates are short stand-ins. Each has its family's markers, and the demands that its published ones make.
"""

import copy
from typing import NamedTuple

from tiny_models import tiny_tokenizer, write_tiny_model

TOOLS = [
    {"name": "ring", "description": "Rings the bell.", "parameters": {"type": "object", "properties": {}}},
    {
        "name": "pour",
        "description": "Pours water.",
        "parameters": {
            "type": "object",
            "properties": {"ml": {"type": "integer", "minimum": 1, "maximum": 999}},
            "required": ["ml"],
            "additionalProperties": False,
        },
    },
]


class Family(NamedTuple):
    markers: list[str]
    template: str
    ring_then_pour: str


QWEN = Family(
    ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}'
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
    '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>\n'
    '<tool_call>\n{"name": "pour", "arguments": {"ml": 250}}\n</tool_call>',
)
LLAMA = Family(
    ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls %}{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    '<|python_tag|>{"name": "ring", "parameters": {}}; {"name": "pour", "parameters": {"ml": 250}}',
)
MISTRAL = Family(
    ["[INST]", "[/INST]", "[TOOL_CALLS]"],
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{{ raise_exception('an id has nine characters') if c.id | length != 9 }}"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}, "id": "{{ c.id }}"}'
    "{{ ', ' if not loop.last }}{% endfor %}]<|im_end|>"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>"
    "{% else %}[INST]{{ m.tool_call_id }}{{ m.content }}[/INST]{% endif %}{% endfor %}",
    '[TOOL_CALLS][{"name": "ring", "arguments": {}}, {"name": "pour", "arguments": {"ml": 250}}]',
)
DEEPSEEK = Family(
    [
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ],
    # It shows no tools, and adds arguments to a string.
    "{% for m in messages %}{{ m.role }}: {% if m.tool_calls %}<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}"
    "{{ '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + c.function.name + '\n```json\n' + c.function.arguments }}"
    "{{ '\n```<｜tool▁call▁end｜>' }}{% endfor %}<｜tool▁calls▁end｜>"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>ring\n```json\n{}\n```<｜tool▁call▁end｜>\n"
    '<｜tool▁call▁begin｜>function<｜tool▁sep｜>pour\n```json\n{"ml": 250}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
)
FAMILIES = {"qwen": QWEN, "llama": LLAMA, "mistral": MISTRAL, "deepseek": DEEPSEEK}


def write_chat_model(folder, family):
    """Its markers are special tokens, which is the harder case: those are left out of a text by default."""
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(family.markers, special_tokens=True)
    tokenizer.chat_template = family.template
    write_tiny_model(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return str(folder)
