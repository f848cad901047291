"""The bounds on what a session holds of images."""

import pytest

from splitserve.engine.session_tree import SessionTree
from splitserve.protocol.calls import AddTurns, NewTurn, RefusedError
from splitserve.protocol.requests import MAX_PIXEL_BYTES, Picture

HALF = Picture(position=0, rows=1, columns=1, pixels=bytes(MAX_PIXEL_BYTES // 2), digest=b"")


def add(tree, name, *, replace=False, spare_pixel_bytes=MAX_PIXEL_BYTES):
    turns = [NewTurn(name, name, [1, 2], [HALF])]
    call = AddTurns(session_id="s", parent_id=None, num_history_tokens=0, replace=replace, turns=turns)
    tree.add(call, b"frontend", 2**20, spare_pixel_bytes)


def test_images_fill_a_session_until_their_turns_are_discarded():
    tree = SessionTree()
    add(tree, "a")
    add(tree, "b")
    with pytest.raises(RefusedError, match=f"{MAX_PIXEL_BYTES} bytes of resized images"):
        add(tree, "c")
    add(tree, "c", replace=True, spare_pixel_bytes=0)
    assert (list(tree.turns), tree.num_pixel_bytes) == (["c"], MAX_PIXEL_BYTES // 2)
    tree.take_back([tree.named("c")])
    assert tree.num_pixel_bytes == 0


def test_images_need_room_in_the_engine_too():
    with pytest.raises(RefusedError, match="take all the memory"):
        add(SessionTree(), "a", spare_pixel_bytes=MAX_PIXEL_BYTES // 2 - 1)
