"""The staging memory that the processes share."""

from hypothesis import given
from hypothesis import strategies as st

from convserve.server.common.alignment import ALIGNMENT
from convserve.server.ipc.arena import Arena


@given(st.lists(st.one_of(st.integers(0, 60_000), st.integers(-9, -1)), max_size=40))
def test_arena_never_hands_out_a_byte_twice_and_heals(moves):
    arena, held = Arena(2**18), []
    view = arena.region.view
    for stamp, move in enumerate(moves):
        if move >= 0 and (offset := arena.allocate(move)) is not None:
            assert offset % ALIGNMENT == 0
            view[offset : offset + move] = bytes([stamp]) * move
            held.append((offset, move, stamp))
        elif held:
            arena.free(*held.pop(move % len(held))[:2])
        assert all(view[offset : offset + size] == bytes([stamp]) * size for offset, size, stamp in held)
    for offset, size, _ in held:
        arena.free(offset, size)
    assert (arena.allocate(2**18), arena.allocate(1)) == (0, None)


def test_arena_tells_a_new_front_end_what_the_last_one_left():
    arena, taken = Arena(2**18), []
    for row in (0, 41, 0, 0, 1):
        arena.take_row(row)
        taken.append(arena.allocate(20_000))
    assert arena.take_row(0) == [(taken[0], 2**15), (taken[2], 2**16)]
    assert (arena.take_row(41), arena.take_row(2)) == ([(taken[1], 2**15)], [])
