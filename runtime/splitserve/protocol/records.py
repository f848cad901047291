"""What an engine reports about a position besides its token: one packed record, laid out by the request's `Inspection`.

A position's record holds what the model made of the tokens *before* it. So the first token of a prompt has none.
Logprobs are the model's own, before any temperature, penalty, bias or grammar.
"""

import numpy as np

from splitserve.protocol.requests import Inspection

MAX_TOP_LOGPROBS = 128
MAX_CHOSEN_IDS = 1024
MAX_RECORDS_BYTES = 256 * 2**20  # of one request, prompt and answer together


def record_type(inspection: Inspection, hidden_size: int) -> np.dtype[np.void]:
    """Every field is made of 32-bit words. Read records with `np.frombuffer(data, record_type(...))`."""
    return np.dtype(
        [
            ("logprob", "<f4"),  # of the token at this position
            ("top_ids", "<i4", (inspection.num_top,)),  # the likeliest first
            ("top_logprobs", "<f4", (inspection.num_top,)),
            ("chosen_logprobs", "<f4", (len(inspection.chosen_ids),)),
            ("hidden_state", "<f4", (hidden_size if inspection.hidden_states else 0,)),  # after the final norm
        ]
    )
