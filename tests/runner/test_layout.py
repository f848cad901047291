from splitserve.runner.graphs import decode_batch_sizes, graph_sizes
from splitserve.runner.layout import StepLayout, StepSize
from splitserve.scheduler.step import StepPlan


def test_decodes_come_first_and_padding_holds_no_token():
    layout = StepLayout.of(StepPlan([], [], rows=[9, 4, 7, 2], num_new_tokens=[5, 1, 1, 3], max_lengths=[5, 8, 30, 20]))
    assert layout.size == StepSize(num_tokens=10, num_entries=4, num_decodes=2, num_prefills=2)
    assert layout.words(StepSize(16, 5, 5, 8)).tolist() == [7, 4, 2, 9, 0, 0, 0, 0] + [0, 1, 2, 5, 10, 10]  # noqa: RUF005
    assert layout.rows[layout.entry_of_item].tolist() == [9, 4, 7, 2]
    assert layout.fresh_prompts() == ((3, 5, 5),)


def test_every_decode_batch_up_to_the_largest_has_a_graph_with_little_padding():
    sizes = graph_sizes(decode_batch_sizes(301), max_mixed_tokens=0)
    for count in range(1, 302):
        room = min(size.num_entries for size in sizes if size.has_room_for(StepSize(count, count, count, 0)))
        assert room - count < (8 if count <= 256 else 32)
    assert max(sizes).num_entries == 301
