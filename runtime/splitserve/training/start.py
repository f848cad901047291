"""A head's first weights. Two things that it would need much text to discover are wired in.

Most attention heads start by fetching the newest token, whose embedding has no other way to the output. The others
start by copying: they look for an earlier place where that token stood, and propose the token that followed it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from splitserve.training.head import Bases, Head, HeadShape, normed
from splitserve.training.teacher import Lesson, Teacher

NUM_SURVEYED_TOKENS = 8192
MATCH_SCORE = 12.0  # of attention, before the softmax, between equal tokens
FEATURE_DAMPING, ROW_DAMPING = 0.5, 0.1


@torch.no_grad()
def new_head(teacher: Teacher, lessons: Iterable[Lesson]) -> Head:
    features, token_ids = _survey(lessons)
    embeddings, rows = normed(teacher.embed(teacher.hot_ids)), teacher.hot_rows.float()
    rows = rows - rows.mean(0)  # which changes no softmax
    bases = Bases(
        torch.stack([_whitening(part, FEATURE_DAMPING) for part in features.chunk(3, dim=1)]),
        _whitening(embeddings, ROW_DAMPING),
        rows @ _whitening(rows, ROW_DAMPING),
    )
    head = Head(HeadShape.for_width(rows.shape[1]), bases).to(rows.device)
    for layer, gain in ((head.fc, 0.7), (head.o_proj, 0.7), (head.gate_proj, 1), (head.up_proj, 1)):
        nn.init.normal_(layer.weight, std=gain * layer.in_features**-0.5)
    for layer in (head.q_proj, head.k_proj, head.v_proj, head.down_proj):
        nn.init.normal_(layer.weight, std=0.1 * layer.in_features**-0.5)
    nn.init.eye_(head.readout.weight).mul_(1.5)
    # The lowest feature of a position still tells which token stands there.
    lowest = head.whitened(features)[:, : head.shape.width]
    token_of_feature = _regression(lowest, normed(teacher.embed(token_ids)) @ bases.embeddings)
    _wire_attention(head, token_of_feature, _regression(embeddings @ bases.embeddings, bases.rows))
    return head


def _wire_attention(head: Head, token_of_feature: Tensor, row_of_token: Tensor) -> None:
    shape, device = head.shape, row_of_token.device
    group_size, num_copying = shape.num_heads // shape.num_kv_heads, (shape.num_kv_heads + 1) // 3
    channels = torch.arange(shape.head_dim, device=device)
    slow = channels[channels % (shape.head_dim // 2) >= shape.head_dim // 4]  # RoPE hardly turns these
    for kv_head in range(shape.num_kv_heads):
        own = kv_head * shape.head_dim + channels  # its rows of k and v, and the part of an embedding that it carries
        is_copying = kv_head < num_copying
        matched = slow if is_copying else channels
        compared = own[matched]
        gain = (MATCH_SCORE * shape.head_dim**0.5 / len(matched)) ** 0.5
        head.v_proj.weight[own, own] = 1
        head.k_proj.weight[compared, compared + shape.width * is_copying] = gain
        if is_copying:
            head.fc.weight[compared] = 0
            head.fc.weight[compared, : shape.width] = 0.7 * token_of_feature[compared]
        for query_head in range(kv_head * group_size, (kv_head + 1) * group_size):
            rows = query_head * shape.head_dim + channels
            head.q_proj.weight[rows[matched], compared] = gain
            if is_copying:
                head.o_proj.weight[:, rows] = row_of_token[:, own] / group_size


def _survey(lessons: Iterable[Lesson]) -> tuple[Tensor, Tensor]:
    """Features, and the tokens at their positions. A text's first position is left out: its features are huge."""
    features, token_ids = [], []
    for lesson in lessons:
        first = max(len(lesson.features) - len(lesson.choices), min(1, len(lesson.features) - 1))
        features.append(lesson.features[first:])
        token_ids.append(lesson.token_ids[first:-1])
        if sum(map(len, token_ids)) >= NUM_SURVEYED_TOKENS:
            break
    return torch.cat(features).float(), torch.cat(token_ids)


def _whitening(vectors: Tensor, damping: float) -> Tensor:
    """A map after which `vectors` have about equal power, one on average, in every direction that is not faint."""
    scales = (vectors.square().mean(0) + 1e-12).rsqrt()
    scaled = vectors * scales
    powers, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
    gains = (powers + damping).rsqrt()
    gains /= (powers * gains.square()).mean().sqrt().clamp(min=1e-3)
    whitening: Tensor = scales[:, None] * (directions * gains) @ directions.T
    return whitening


def _regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The weight of the linear layer that best maps one to the other."""
    moments = inputs.T @ inputs / len(inputs) + 0.02 * torch.eye(inputs.shape[1], device=inputs.device)
    weight: Tensor = torch.linalg.solve(moments, inputs.T @ outputs / len(inputs)).T
    return weight
