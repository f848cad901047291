"""Which running requests may enter a step, when steps pass through several stages."""

import math
from collections.abc import Collection, Iterable, Iterator

from splitserve.scheduler.request import Request


def shifts_of(running: Collection[Request], num_stages: int) -> Iterator[Iterable[Request]]:
    """A step takes the first of them in which any request can go on. `running` may shrink meanwhile.

    The first stage needs a request's last token, which the last stage draws. So answers take turns, in as many shifts
    as there are stages. The chunks of a prompt need no draw, and follow each other at once.
    """
    if num_stages == 1:
        yield running
        return
    behind = [request for request in running if request.num_scheduled_tokens < len(request.token_ids)]
    answering = sorted((each for each in behind if each.num_due_tokens == 1), key=lambda each: each.last_step)
    held_back = set(answering[math.ceil(len(running) / num_stages) :])
    yield [request for request in behind if request not in held_back]
    yield [request for request in behind if request in held_back and request in running]
