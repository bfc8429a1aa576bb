import pytest

from pyqs.client.progress import Reading
from pyqs.monitor import text
from pyqs.monitor.failures import FailureGroups
from pyqs.monitor.outcomes import Outcomes
from pyqs.monitor.throughput import Throughput
from pyqs.server.ledger import Ledger
from pyqs.server.records import Ended, NodeRecord, Owner, WorkerRecord
from pyqs.space.space import Space
from pyqs.task import DEFAULT_TERMS
from pyqs.wire.blobs import NO_CARGO
from pyqs.wire.messages import SINGLE, Failure


def test_the_rate_follows_a_change_of_pace():
    throughput = Throughput(0)
    for second in range(1, 101):
        throughput.add(1000 if second <= 50 else 10, 0, second - 1, second)
    assert throughput.rate(100, enough=8) == pytest.approx(10)


def test_slow_tasks_have_a_rate_between_their_ends():
    throughput = Throughput(0)
    for turn in range(1, 21):
        throughput.add(2, 0, 600 * (turn - 1), 600 * turn)
    assert throughput.rate(12_300, enough=8) == pytest.approx(2 / 600, rel=0.15)


def test_time_without_work_does_not_lower_the_rate():
    throughput = Throughput(0)
    throughput.add(50, 0, 1000, 1001)
    assert throughput.rate(1001, enough=8) == 50


def test_a_long_run_keeps_every_count_in_few_steps():
    throughput = Throughput(0)
    for second in range(0, 1_000_000, 100):
        throughput.add(3, 1, second, second)
    series = throughput.series(1_000_000)
    assert 120 <= len(series["done"]) <= 240
    assert (sum(series["done"]), sum(series["failed"])) == (30_000, 10_000)
    assert all(abs(count - 3 * series["step"] / 100) <= 3 for count in series["done"][:-1])


def test_endless_kinds_of_failure_are_counted_in_few_groups():
    groups = FailureGroups()
    for number in range(1000):
        groups.add(Failure("raised", f"Error{number}", "no"), number)
    described = groups.describe()
    assert (len(described), described[0]["count"], sum(group["count"] for group in described)) == (51, 950, 1000)


def test_history_is_bounded_and_successes_do_not_push_out_a_failure():
    ledger, outcomes = Ledger(Space()), Outcomes(0)
    worker = WorkerRecord(NodeRecord("id", 1, "lab1", 1), 1)
    ledger.add(Owner(0), [(n, 1, SINGLE, b"", (), DEFAULT_TERMS, None, None) for n in range(1, 30_001)], 0)
    failure = Failure("raised", "KeyError", "'x'")
    outcomes.watch([Ended(e, b"", NO_CARGO, failure if e.id == 1 else None, worker) for e in ledger.tasks.values()], 1)
    rows = outcomes.history(0)
    assert [row["id"] for row in rows] == [1, *range(20_001, 30_001)]
    assert (rows[0]["state"], rows[0]["error"], rows[0]["host"]) == ("failed", "KeyError: 'x'", "lab1")


def test_results_from_a_journal_do_not_count_in_the_rate():
    ledger, outcomes = Ledger(Space()), Outcomes(0)
    ledger.add(Owner(0), [(1, 500, 0, b"", (), DEFAULT_TERMS, None, None)], 0)
    outcomes.watch([Ended(ledger.tasks[1], b"", NO_CARGO, None, None)], 1)
    assert outcomes.throughput.rate(2, enough=1) == 0


@pytest.mark.parametrize(
    ("reading", "words"),
    [
        (Reading(1200, 3, 5000, 100, 8, 2), "1,200/5,000 done, 3 failed, 8 running, 100/s, 00:38 left, 2 nodes"),
        (Reading(4, 0, None, 0.05, 1, 1), "4 done, 1 running, 3.0/min, 1 node"),
        (Reading(1, 0, 3, 1 / 1800), "1/3 done, 2.0/h, 1:00:00 left"),
    ],
)
def test_a_reading_in_words(reading, words):
    assert reading.describe() == words


def test_users_text_cannot_steer_a_terminal():
    assert text.printable("größe\x1b[2J\n\udc80") == "größe\\x1b[2J\\n\\udc80"


def test_a_list_of_jobs_ends_with_the_first_traceback():
    errors = "its worker buried it", "Traceback:\n  in upper\nKeyError: 1", "Traceback:\n  in lower\nKeyError: 2"
    lines = list(text.jobs([{"id": n, "state": "buried", "note": "", "error": e} for n, e in enumerate(errors)]))
    assert lines[-4].startswith("Job 1 failed")
    assert lines[-3:] == ["    Traceback:", "      in upper", "    KeyError: 1"]
