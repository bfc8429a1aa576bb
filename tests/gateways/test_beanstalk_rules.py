"""What depends on time, or cannot be compared with beanstalkd 1.12."""

import pytest

from pyqs.gateways.beanstalk import codec
from tests.gateways.bench import Bench
from tests.gateways.clients import parse_stats, put


@pytest.fixture
def bench():
    return Bench()


def stats(peer, command):
    return parse_stats(peer.say(command + b"\r\n").removesuffix(b"\r\n"))


def test_a_delayed_job_goes_to_the_longest_waiting_worker_when_due(bench):
    producer, first, second = bench.beanstalk(), bench.beanstalk(), bench.beanstalk()
    producer.say(put(b"later", delay=5))
    assert stats(producer, b"stats-job 1")["time-left"] == "4"
    assert first.say(b"reserve\r\nlist-tube-used\r\n") == second.say(b"reserve\r\n") == b""
    assert stats(producer, b"stats")["current-waiting"] == "2"
    bench.wait(4.9)
    assert first.say() == b""
    bench.wait(0.2)
    assert (first.say(), second.say()) == (b"RESERVED 1 5\r\nlater\r\nUSING default\r\n", b"")


def test_a_job_whose_time_runs_out_regains_its_place(bench):
    slow, other = bench.beanstalk(), bench.beanstalk()
    slow.say(put(b"a", ttr=10) + put(b"b") + b"reserve\r\n")
    bench.wait(9)
    assert slow.say(b"touch 1\r\n") == b"TOUCHED\r\n"
    bench.wait(9)
    assert stats(other, b"stats-job 1")["state"] == "reserved"
    bench.wait(1.1)
    assert slow.say(b"touch 1\r\nrelease 1 0 0\r\nbury 1 0\r\n") == b"NOT_FOUND\r\n" * 3
    assert other.say(b"reserve\r\n") == b"RESERVED 1 1\r\na\r\n"
    assert slow.say(b"delete 1\r\n") == b"NOT_FOUND\r\n"
    assert stats(other, b"stats-job 1")["timeouts"] == stats(other, b"stats")["job-timeouts"] == "1"


def test_a_worker_is_not_left_waiting_in_a_jobs_last_second(bench):
    worker = bench.beanstalk()
    worker.say(put(b"a", ttr=10) + b"reserve\r\nreserve-with-timeout 60\r\n")
    bench.wait(8.9)
    assert worker.say() == b""
    bench.wait(0.2)
    assert worker.say(b"reserve-with-timeout 0\r\n") == b"DEADLINE_SOON\r\n" * 2
    assert worker.say(put(b"b") + b"reserve\r\n").endswith(b"RESERVED 2 1\r\nb\r\n")


def test_a_reserve_times_out_once(bench):
    worker = bench.beanstalk()
    worker.say(b"reserve-with-timeout 3\r\n")
    bench.beanstalk().say(put(b"a"))
    assert worker.say(b"reserve-with-timeout 5\r\n") == b"RESERVED 1 1\r\na\r\n"
    bench.wait(4)
    assert worker.say() == b""
    bench.wait(1.1)
    assert worker.say() == b"TIMED_OUT\r\n"


def test_a_pause_ends_by_itself_and_a_later_one_replaces_it(bench):
    admin, worker = bench.beanstalk(), bench.beanstalk()
    admin.say(b"pause-tube default 2\r\npause-tube default 10\r\n" + put(b"a"))
    worker.say(b"reserve\r\n")
    bench.wait(5.5)
    assert worker.say() == b""
    tube = stats(admin, b"stats-tube default")
    assert (tube["pause"], tube["pause-time-left"], tube["cmd-pause-tube"]) == ("10", "4", "2")
    bench.wait(5)
    assert worker.say() == b"RESERVED 1 1\r\na\r\n"


def test_the_jobs_of_a_worker_that_leaves_go_on_most_urgent_first(bench):
    leaver, waiter = bench.beanstalk(), bench.beanstalk()
    leaver.say(put(b"a", priority=9) + b"reserve\r\n" + put(b"b", priority=1) + b"reserve\r\nreserve\r\n")
    waiter.say(b"reserve\r\n")
    leaver.session.close()
    assert waiter.say() == b"RESERVED 2 1\r\nb\r\n"


@pytest.mark.parametrize("line", [b"use a\rb", b"x" * 223, b"x" * 447, b"kick -1", b"kick 1x", b"quit now"])
def test_a_line_that_beanstalkd_misreads_is_one_bad_format(bench, line):
    assert bench.beanstalk().say(line + b"\r\nuse b\r\n") == b"BAD_FORMAT\r\nUSING b\r\n"


@pytest.mark.parametrize("name", ["123", "1.5", "+1", "0x1F", "1e3", "2001-01-01", "true", "No", "null", ".inf"])
def test_names_that_yaml_would_misread_are_quoted(name):
    assert codec.text(name) == f'"{name}"'


@pytest.mark.parametrize("name", ["default", "1st", "a.b-c", "$x(1)", "notify", "/queue/a"])
def test_other_names_are_not(name):
    assert codec.text(name) == name
