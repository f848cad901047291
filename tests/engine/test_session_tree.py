"""The bounds on what a session holds of images."""

import msgspec
import pytest

from splitserve.engine.session_tree import SessionTree, Usage
from splitserve.protocol.calls import AddTurns, MovedTurn, NewTurn, RefusedError
from splitserve.protocol.requests import MAX_PIXEL_BYTES, Picture

HALF = MAX_PIXEL_BYTES // 2


def add(tree, name, *digests, replace=False, spare_pixel_bytes=2**30):
    pictures = [Picture(position=0, rows=1, columns=1, pixels=bytes(HALF), digest=digest) for digest in digests]
    turns = [NewTurn(name, name, [1, 2], pictures)]
    call = AddTurns(session_id="s", parent_id=None, num_history_tokens=0, replace=replace, turns=turns)
    tree.add(call, b"frontend", Usage(2**20, spare_pixel_bytes))
    return tree.named(name)


def test_a_session_holds_and_counts_each_image_once():
    tree = SessionTree()
    first, second = add(tree, "first", b"a"), add(tree, "second", b"a", b"b")
    assert second.pictures[0].pixels is first.pictures[0].pixels
    with pytest.raises(RefusedError, match=f"{MAX_PIXEL_BYTES} bytes of resized images"):
        add(tree, "third", b"c")
    tree.take_back([second])
    assert tree.usage.num_pixel_bytes == HALF


def test_replaced_images_count_for_the_engine_while_they_may_come_back():
    tree = SessionTree()
    tree.finish(add(tree, "old", b"a", b"b"), [3])
    new = add(tree, "new", b"c", replace=True)
    assert tree.usage.num_pixel_bytes == 3 * HALF
    tree.finish(new, [3])
    assert tree.usage.num_pixel_bytes == HALF


def test_an_engine_that_is_full_of_images_still_takes_text():
    tree = SessionTree()
    with pytest.raises(RefusedError, match="take all the memory"):
        add(tree, "image", b"a", spare_pixel_bytes=HALF - 1)
    add(tree, "text", spare_pixel_bytes=-1)
    assert list(tree.turns) == ["text"]


def test_a_tree_travels_whole_and_with_each_image_once():
    tree = SessionTree()
    for name, digests in (("first", [b"a"]), ("second", [b"a", b"b"])):
        tree.finish(add(tree, name, *digests), [3, len(digests)])
    frame = msgspec.msgpack.encode(tree.moved_turns())
    assert len(frame) < MAX_PIXEL_BYTES + 1000
    moved = SessionTree.of(msgspec.msgpack.decode(frame, type=list[MovedTurn]))
    assert moved.usage == tree.usage
    for name in ("first", "second"):
        assert moved.history(moved.named(name), with_output=True) == tree.history(tree.named(name), with_output=True)
