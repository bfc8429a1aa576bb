from hypothesis import given
from hypothesis import strategies as st

from pyqs.space.bag import Bag
from pyqs.space.patterns import ANY, EQUAL
from pyqs.space.queue import DELAYED, LEASED, READY, Entry
from pyqs.space.space import Space

MOVES = st.tuples(st.sampled_from(["write", "delay", "lease", "bury", "settle", "advance"]), st.integers(0, 11))


@given(st.lists(MOVES, max_size=80))
def test_the_first_entry_is_always_the_ready_one_of_lowest_rank(moves):
    space, now = Space(), 0
    queue = space.queue("q", lambda entry, previous: None)
    entries = [Entry(queue, (number % 3, number)) for number in range(12)]
    for move, number in moves:
        entry = entries[number]
        if move == "advance":
            now += number
            space.advance(now)
            assert all(each.due is None or each.due > now for each in entries)
        elif move == "delay":
            space.write(entry, at=now + 5)
        elif move == "lease":
            space.lease(entry, "holder", until=now + 7)
        else:
            getattr(space, move)(entry)
        ready = [each for each in entries if each.state is READY]
        assert queue.first() is min(ready, key=lambda each: each.rank, default=None)
        assert queue.leased == sum(each.state is LEASED for each in entries)


def test_time_moves_entries_on_and_says_from_where():
    space, moved = Space(), []
    queue = space.queue("q", lambda entry, previous: moved.append((entry.rank[1], previous)))
    delayed, leased, mortal = (Entry(queue, (0, number)) for number in range(3))
    space.write(delayed, at=1)
    space.lease(leased, "holder", until=2)
    space.write(mortal, expires=3)
    space.advance(3)
    assert moved == [(0, DELAYED), (1, LEASED), (2, READY)]
    assert list(queue.ready.values()) == [delayed, leased]


def test_a_search_looks_only_at_tuples_that_share_its_rarest_value(monkeypatch):
    bag, looked_at = Bag(Space(), lambda entry: None), []
    for number in range(10_000):
        bag.write(("job", number, "x"), None, None)
    monkeypatch.setattr("pyqs.space.bag.matches", lambda pattern, fields: not looked_at.append(fields))
    found = list(bag.find(((EQUAL, "job"), (EQUAL, 9_999), (ANY, None))))
    assert [entry.fields for entry in found] == looked_at == [("job", 9_999, "x")]
