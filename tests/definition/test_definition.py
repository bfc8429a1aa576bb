"""The definition API, through `pyqs-server`."""

import signal
import textwrap

import pytest

from tests.support import is_alive, wait_until


@pytest.fixture
def define(write):
    def define(body, top=""):
        head = "import os, time, itertools, pyqs\nfrom pyqs import Task\ndef show(server, result): print(result)\n"
        main = "@pyqs.define_server\ndef main(server, args):\n" + textwrap.indent(textwrap.dedent(body), "    ")
        return write("server.py", f"{head}{textwrap.dedent(top)}\n{main}")

    return define


@pytest.fixture
def run(define, start):
    return lambda body, top="", workers=2, flags=(): start(
        "pyqs-server", define(body, top), "-p", 0, "--execute-node", workers, *flags
    ).wait()


def test_a_node_that_starts_first_waits_for_its_server(define, start, tmp_path):
    node = start("pyqs-node", f"PYRO:pyqs@./u:{tmp_path}/socket", "-P", 2)
    wait_until(lambda: "trying" in node.stderr)
    server = start("pyqs-server", define("server.queue.add(Task(abs, args=[-3], hook=show))"), "-u", "socket")
    assert server.succeed() == "3\n"
    assert node.wait().status == 0


def test_priorities_commands_and_hooks_that_add_tasks(run):
    body = """
        def again(server, result):
            server.queue.add(pyqs.CommandTask(["echo", "a  $b"], hook=lambda s, done: print(done.stdout, end="")))
            server.queue.add(pyqs.CommandTask("exit 3", on_error=lambda s, error: print(error.returncode)))
        server.queue.add(Task(str, args=["low"], hook=again))
        server.queue.add(Task(str, args=["high"], hook=show, priority=1))
    """
    assert run(body, workers=1).succeed() == "high\na  $b\n3\n"


def test_wait_pauses_a_generator_until_its_hooks_have_run(run):
    body = """
        seen = []
        def rounds():
            yield pyqs.WAIT
            for _ in range(3):
                for n in range(50):
                    yield Task(abs, args=[n], hook=lambda s, r: seen.append(r))
                yield pyqs.WAIT
                print(len(seen))
        server.add_task_generator(rounds())
    """
    assert run(body).succeed() == "50\n100\n150\n"


def test_an_endless_generator_is_drawn_lazily_and_exit_ends_it(run):
    body = """
        drawn = itertools.count()
        def enough(server, n):
            print(next(drawn) < 200)
            server.exit()
        server.add_task_generator(Task(time.sleep, args=[0.05], hook=enough) for _ in drawn)
    """
    assert run(body).succeed() == "True\n"


def test_events_fire_once_each_time_their_condition_comes_true(run):
    body = """
        server.queue.add(Task(abs, args=[1]))
        for event in "empty_queue", "task_assigned":
            server.add_hook(event, lambda server, event=event: print(event))
        server.add_hook("finish", lambda server: server.queue.add(Task(abs, args=[2])), repeat=1)
        server.add_hook("finish", lambda server: print("finish"))
        server.add_hook("finish", lambda server: print("deleted"), name="gone")
        server.delete_hook("finish", "gone")
    """
    assert run(body).succeed().split() == ["empty_queue", "task_assigned"] * 2 + ["finish"]


def test_every_worker_is_initialized_and_finalized_once(run, tmp_path):
    top = """
        def mark(text):
            with open(f"log-{os.getpid()}", "a") as file: file.write(text)
    """
    body = """
        server.add_task_generator(Task(mark, args=["t"]) for _ in range(20))
        server.set_initialization_task(Task(mark, args=["<"]), Task(mark, args=["("]))
        server.set_finalization_task(Task(lambda: (time.sleep(0.2), mark(">"))))
    """
    run(body, top, workers=3).succeed()
    assert [log.read_text().replace("t", "") for log in tmp_path.glob("log-*")] == ["<(>"] * 3


def test_alike_failures_read_as_one_and_the_rest_finish(run):
    body = """
        for n in range(100):
            server.queue.add(Task(picky, args=[n], note=f"input {n}", hook=show))
    """
    server = run(body, "def picky(n):\n    return n if n < 2 else {}[n]", workers=1)
    assert (server.status, server.stdout) == (1, "0\n1\n")
    assert "task 3 (input 2) failed on" in server.stderr and "98 of 100 tasks failed" in server.stderr
    assert server.stderr.count("return n if n < 2") == 1 and "calculator" not in server.stderr


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("server.queue.add(Task(abs, args=[1], hook=lambda s, r: 1 / 0))", 1, "ZeroDivisionError"),
        ("server.add_task_generator(Task(abs, args=[1 / n]) for n in [1, 0])", 1, "a task generator failed"),
        ("server.add_task_generator([abs])", 1, "only a pyqs.Task"),
        ("server.set_initialization_task(Task(open, args=['/none'])); server.queue.add(Task(list))", 1, "/none"),
        ("server.add_hook('finished', print)", 2, "'finished' is not an event"),
        ("server.add_hook('finish', lambda: 0)", 2, "a function of (server)"),
        ("server.queue.add(Task(abs, args=[(n for n in [])]))", 2, "argument 1, of type generator"),
        ("server.queue.add(Task(dict, args={'a': 1}))", 2, "write kwargs="),
        ("server.queue.add(7)", 2, "not an int"),
        ("yield Task(list)", 2, "main has a `yield`"),
        ("server.queue.add(Task(list, hook=lambda s, r: (yield)))", 1, "has a `yield`"),
        ("server.set_initialization_task(Task(list, group='gpu'))", 2, "takes no option but"),
        ("server.queue.add(Task(list, hook=lambda s, r: exit(3)))", 3, "called sys.exit(3)"),
        ("server.add_task_generator(exit('no input') for _ in [1])", 1, "no input"),
        ("server.queue.add(Task(3, 'calc'))", 2, "has no method 'calc'"),
    ],
)
def test_mistakes_end_the_run_with_one_message(run, body, status, words):
    server = run(body)
    assert server.status == status and server.stderr.count(words) == 1, server.stderr
    assert "/pyqs/" not in server.stderr


def test_sys_exit_in_a_hook_finalizes_and_hides_no_failure(run, tmp_path):
    body = """
        server.set_finalization_task(Task(os.mkdir, args=["finalized"]))
        server.queue.add(Task(abs))
        server.queue.add(Task(list, hook=lambda server, result: exit()))
    """
    assert run(body, workers=1).status == 1 and (tmp_path / "finalized").exists()


def test_async_hooks_and_generic_functions_work(run):
    top = """
        from typing import Callable, ParamSpec, TypeVar
        P, T = ParamSpec("P"), TypeVar("T", bound=int)
        def apply(function: Callable[P, T], *args: P.args) -> T: return function(*args)
        async def tell(server, result): print(result)
    """
    assert run("server.queue.add(Task(apply, args=[abs, -2], hook=tell))", top).succeed() == "2\n"


def test_a_slow_hook_does_not_stall_the_nodes(run):
    body = """
        def wait_for_the_others(server, result):
            while not os.path.exists("19"):
                time.sleep(0.01)
        server.queue.add(Task(list, hook=wait_for_the_others))
        server.add_task_generator(Task(lambda n: (time.sleep(0.02), os.mkdir(str(n))), args=[n]) for n in range(20))
    """
    assert run(body).status == 0


def test_a_task_for_a_missing_group_is_reported_and_holds_back_nothing(define, serve, start):
    body = (
        "server.add_task_generator(Task(abs, args=[n], hook=show, group='gpu' if n < 99 else None) for n in range(100))"
    )
    server = serve(define(body), "--execute-node", 1)
    wait_until(lambda: server.stdout == "99\n" and "no node is in the group 'gpu'" in server.stderr)
    start("pyqs-node", server.uri, "--group", "gpu")
    assert len(server.succeed().split()) == 100


def test_a_definition_has_options_of_its_own_and_defaults_for_ours(write, start):
    source = """\ufeffimport pyqs
@pyqs.option_parser
def options(parser):
    parser.add_argument("--size", type=int, default=1, help="how large")
@pyqs.define_server(unix="socket", execute_node=1)
def main(server, args):
    print(args.size, server.uri.endswith("/socket"))
"""
    path = write("server.py", source.replace("\n", "\r\n"))
    assert start("pyqs-server", path, "--", "--size", 3).succeed() == "3 True\n"
    assert start("pyqs-server", path, "-p", 0).succeed() == "1 False\n"
    assert "how large" in start("pyqs-server", path, "--help").succeed()


def test_a_server_makes_room_for_thousands_of_workers(run):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        server = run("import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert int(server.succeed()) > 1024 or hard == 1024


def test_ctrl_c_ends_the_server_and_its_nodes(define, serve, start, tmp_path):
    server = serve(define("server.queue.add(Task(lambda: (os.mkdir('on'), time.sleep(600))))"), "--execute-node", 1)
    wait_until((tmp_path / "on").exists)
    family = server.family()
    server.process.send_signal(signal.SIGINT)
    assert server.wait(5).status == 130 and "Traceback" not in server.stderr
    wait_until(lambda: not any(map(is_alive, family)), timeout=5)


def test_a_detached_server_serves_until_it_is_terminated(start, tmp_path):
    import os

    import pyqs

    start("pyqs-server", "-u", "socket", "--execute-node", 1, "--detach", "--pid-file", "pid").succeed()
    with pyqs.connect(f"PYRO:pyqs@./u:{tmp_path}/socket") as client:
        assert client.submit(abs, -1).result(30) == 1
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
    wait_until(lambda: not (tmp_path / "socket").exists())
