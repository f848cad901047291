"""A server's command line: its options as flags, SGLang's abbreviations of them, and `--config`."""

import argparse
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from splitserve.errors import OptionError
from splitserve.launch.command import FlagParser
from splitserve.options import add_flags
from splitserve.options.config_file import read_config_file
from splitserve.options.parsing import canonical_name, given_values, warnings_for
from splitserve.options.sglang import completions
from splitserve.options.values import flag_of

logger = logging.getLogger(__name__)

MAX_SHOWN_COMPLETIONS = 4


class OptionParser(FlagParser):
    """Has a flag for each option of `root`."""

    def __init__(self, command: str, description: str, root: type[Any]) -> None:
        # argparse's own abbreviations would break whenever a flag is added.
        super().__init__(command, description=description, allow_abbrev=False)
        self._root = root
        self.add_argument_group("config").add_argument(
            "--config", metavar="FILE", help="A YAML mapping of options by their names. Flags win over it."
        )
        add_flags(self, root)

    def read(self, argv: Iterable[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """All flags, and the values that they and the file give to the root's options."""
        flags = self.parse_args([self._spell_out(word) for word in argv])
        from_file = {} if flags.config is None else read_config_file(self._root, flags.config)
        return flags, from_file | given_values(self._root, flags)

    def warn_about(self, values: Mapping[str, Any]) -> None:
        for warning in warnings_for(self._root, values):
            logger.warning("%s", warning)

    def _spell_out(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        known = self._option_string_actions
        if not flag.startswith("--") or flag in known or " " in flag:
            return word
        matches = [f"--{name}" for name in completions(flag[2:].replace("_", "-")) if f"--{name}" in known]
        if len({known[match].dest for match in matches}) > 1:
            more = ", ..." if len(matches) > MAX_SHOWN_COMPLETIONS else ""
            raise OptionError(f"{flag} is ambiguous: {', '.join(matches[:MAX_SHOWN_COMPLETIONS])}{more}")
        # An unknown flag is refused here, with the nearest name. argparse would also repeat its value, perhaps a key.
        full_flag = matches[0] if matches else flag_of(canonical_name(self._root, flag))
        return full_flag + equals + value
