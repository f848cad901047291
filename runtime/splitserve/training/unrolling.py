"""Drafts from every learned position at once, for several steps, as the head will when it serves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from splitserve.training.head import Head, KeysAndValues
from splitserve.training.teacher import Lesson


class Step(NamedTuple):
    logits: Tensor  # [chains, hot tokens]
    loss: Tensor  # the cross-entropy against the teacher, summed over the chains
    is_right: Tensor  # [chains]: whether head and teacher agree on the likeliest token


def unroll(head: Head, embed: nn.Module, lessons: Sequence[Lesson], num_steps: int) -> Iterator[Step]:
    """A *chain* starts from the target's features at one position, and goes on from the head's own output.

    It attends to the features up to its start and to its own earlier steps. It ends at its first wrong draft, since
    serving throws away all that follows one.
    """
    device = lessons[0].features.device
    # The lessons lie end to end. A slot holds a position's features, with the next token and what may follow that.
    positions = torch.cat([torch.arange(len(lesson.features), device=device) for lesson in lessons])
    num_left = torch.cat([torch.arange(len(lesson.features), 0, -1, device=device) for lesson in lessons])
    is_learned = num_left <= torch.cat([torch.full_like(each.token_ids[1:], len(each.choices)) for each in lessons])
    label_of_slot = is_learned.cumsum(0) - 1
    choices = torch.cat([lesson.choices for lesson in lessons])
    probabilities = torch.cat([lesson.probabilities for lesson in lessons])
    embeddings = embed(torch.cat([lesson.token_ids[1:] for lesson in lessons]))

    states = head.read(torch.cat([lesson.features for lesson in lessons]))
    inputs = head.inputs(embeddings, states)
    past = head.keys_and_values(inputs, positions)
    slots = torch.arange(len(positions), device=device)
    chains = slots[is_learned]  # each is known by the slot where it starts
    sees = (slots <= chains[:, None]) & (slots >= (chains - positions[chains])[:, None])
    states, inputs = states[chains], inputs[chains]
    for step in range(num_steps):
        if step:
            inputs = head.inputs(embeddings[chains + step], states)
            added = head.keys_and_values(inputs, positions[chains + step])
            past = KeysAndValues(*(torch.cat(pair, 1) for pair in zip(past, added, strict=True)))
            sees = torch.cat([sees, chains == chains[:, None]], 1)
        states = head(inputs, states, positions[chains + step], past, sees)
        logits, labels = head.logits(states), label_of_slot[chains + step]
        loss = -(logits.log_softmax(1).gather(1, choices[labels]) * probabilities[labels]).sum()
        is_right = logits.detach().max(1).indices == choices[labels, 0]
        yield Step(logits, loss, is_right)
        goes_on = is_right & (num_left[chains] > step + 1)
        chains, states, sees = chains[goes_on], states[goes_on], sees[goes_on]
        if not len(chains):
            return
