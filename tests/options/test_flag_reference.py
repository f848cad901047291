"""docs/flags.md is made from the commands' parsers. Run this file to write it again."""

import itertools
from pathlib import Path

from splitserve.launch import router, serve
from splitserve.options.sglang import FOREIGN_FLAGS

PAGE = Path(__file__).parents[2] / "docs" / "flags.md"

INTRODUCTION = """\
# Flags

<!-- Generated from the code by `python tests/options/test_flag_reference.py`. -->

These names are public and stay, and so do the prefixes that SGLang takes for them, such as `--mem-frac`.
`python -m splitserve.launch_server` is `splitserve serve`. [`splitserve.Engine`](api.md#the-offline-engine) takes the
same options in snake case, except for the groups `handoff`, `cluster`, `http`, `health` and `metrics`.

A flag that another flag, the model or the device leaves with nothing to do is named at the start, unless it has its
default value. Most get a warning, such as `--max-loras-per-batch has no effect: it needs --enable-lora`. The settings
of speculation, double sparsity, the hierarchical cache, two-batch overlap and tracing are refused without their switch.
"""

FOREIGN_INTRODUCTION = """\
## SGLang's other flags

`splitserve serve` knows these too. A refused one passes with a value that asks for nothing, such as `--dcp-size 1`.

| What happens | Flags |
|---|---|"""

TREATMENTS = {"always_on": "Always on", "ignored": "Ignored with a warning: {}", "refused": "Refused: {}"}


def describe_flag(action):
    value = action.metavar if isinstance(action.metavar, str) else "URL [PORT]" if action.metavar else "VALUE"
    is_list = action.nargs == "+" and not isinstance(action.metavar, tuple)
    usage = ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}{' ...' * is_list}")
    return f"| `{usage}` | {action.help.replace('%%', '%')} |"


def render_page():
    lines = [INTRODUCTION]
    for parser in (serve.build_parser(), router.build_parser()):
        lines += [f"## `{parser.prog}`\n", f"{parser.description}\n"]
        for group in parser._action_groups[2:]:  # after argparse's own two
            lines += [f"### {group.title}\n", "| Flag | Meaning |", "|---|---|"]
            lines += [*map(describe_flag, group._group_actions), ""]
    lines.append(FOREIGN_INTRODUCTION)
    for outcome, flags in itertools.groupby(FOREIGN_FLAGS.values(), lambda f: TREATMENTS[f.treatment].format(f.reason)):
        names = " ".join(f"`--{flag.name.replace('_', '-')}`" for flag in flags)
        lines.append(f"| {outcome} | {names} |")
    return "\n".join([*lines, ""])


def test_the_flag_reference_is_current():
    assert PAGE.read_text() == render_page(), f"run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(render_page())
