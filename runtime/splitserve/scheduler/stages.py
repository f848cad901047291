"""Which running requests may enter a step, when steps pass through several stages."""

import math
from collections.abc import Collection, Iterable

from splitserve.scheduler.request import Request


def due_for_step(running: Collection[Request], num_stages: int) -> Iterable[Request]:
    """The first stage needs a request's last token, which the last stage draws. So answers take turns, in as many
    shifts as there are stages. The chunks of a prompt need no draw, and follow each other at once."""
    if num_stages == 1:
        return running
    behind = [request for request in running if request.num_scheduled_tokens < len(request.token_ids)]
    answering = sorted((each for each in behind if each.num_due_tokens == 1), key=lambda each: each.last_step)
    held_back = set(answering[math.ceil(len(running) / num_stages) :])
    return [request for request in behind if request not in held_back]
