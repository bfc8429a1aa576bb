"""pyqs-execute with servers and nodes behind a real sshd."""

import os
import re
import shutil
import signal
import sys

import psutil
import pytest

from tests.execute.conftest import results
from tests.support import BIN, ROOT, is_alive, wait_until
from tests.testbed.sshd import free_port

SQUARES = ["0 None", "1 None", "4 None"]


@pytest.fixture
def lab(sshd, tmp_path):
    """The start of an execute file, with templates for a server and a node on the test's host."""
    over_ssh = f"ssh='testbed', ssh_config='{sshd.config}', template=True"
    return (
        "default_clear('port')\n"
        f"server('far', load='squares.py', python='{sys.executable}', env={{'GATE': '{tmp_path}/gate'}}, {over_ssh})\n"
        f"node('far', processes=1, {over_ssh})\n"
    )


def remote_server(home):
    def is_it(info):
        return "= 'pyqs-server'" in " ".join(info["cmdline"] or ()) and (info["environ"] or {}).get("PYQS_HOME") == str(
            home
        )

    [server] = [process for process in psutil.process_iter(["cmdline", "environ"]) if is_it(process.info)]
    return server


def test_a_bare_host_works_for_a_local_server(execute, lab):
    run = execute(lab + "server('s', load='squares.py', port=0); node('n', base='far', env={'WHO': 'far'})")
    assert results(run.succeed()) == ["0 far", "1 far", "4 far"]


def test_each_bad_host_is_named_when_none_is_good(execute, lab, sshd):
    sshd.alias("closed", Port=free_port())
    text = "server('s', load='squares.py', port=0)\n"
    text += "node('a', base='far', ssh='closed'); node('b', base='far', setup='false')"
    run = execute(lab + text).wait()
    assert run.status == 1
    assert re.search(r"no node is left.*a on closed: unreachable", run.stderr, re.DOTALL)
    assert re.search(r"no node is left.*testbed: `setup` failed", run.stderr, re.DOTALL)


def test_a_remote_node_has_a_log(execute, lab, write, log):
    write("lab/loud.py", "import os; os.write(2, 'loaded é\\n'.encode())")
    run = execute(
        lab + "server('s', load='squares.py', port=0); node('n', base='far', load='loud.py', setup='echo hi')"
    )
    run.succeed()
    assert (log("node-n.log"), run.stderr) == ("hi\nloaded é\n", "")


def test_slurm_jobs_work_for_a_local_server(execute, start, slurm, log):
    job = "slurm={}, processes=1, env={'WHO': 'job'}, setup='echo hi'"
    execute(f"server('s', load='squares.py'); node('n', {job})", "-i").succeed()
    run = slurm.python(start, BIN / "pyqs-execute", "lab/execute.py")
    assert results(run.succeed()) == ["0 job", "1 job", "4 job"]
    assert re.fullmatch(r"hi\n\[job \d+\] hi\n", log("node-n.log"))


@pytest.mark.parametrize("client", ["ssh", "asyncssh"])
def test_a_remote_server_is_reached_through_ssh_alone(stuck, lab, sshd, home, tmp_path, log, client):
    run = stuck(lab + f"server('s', base='far', ssh_client='{client}'); node('n', base='far')")
    assert remote_server(home).net_connections("inet") == []
    (tmp_path / "gate").touch()
    assert results(run.succeed()) == results(log("server.log")) == SQUARES
    wait_until(lambda: not list(sshd.tmp.iterdir()))


def test_a_remote_server_gets_the_modules_beside_its_definition(execute, lab, write, sshd, tmp_path):
    shutil.copytree(ROOT / "examples/simple", tmp_path / "lab/simple")
    with (tmp_path / "lab/simple/task.py").open("a") as task:
        task.write("import os\nfrom tools.deep import WORD\nif os.getcwd().endswith('home'): print(WORD, __file__)")
    write("lab/simple/tools/deep.py", "from .deeper import WORD")
    write("lab/simple/tools/deeper.py", "WORD = 'sent'")
    write("lab/simple/unused.py", "")
    shown = execute(lab + "server('s', base='far', load='simple/server.py'); node('n', processes=1)").succeed()
    assert "Result is 32" in shown
    folder = os.path.dirname(re.search(r"sent (.*)", shown)[1])
    assert not folder.startswith(str(tmp_path))
    assert set(os.listdir(folder)) - {"__pycache__"} == {"server.py", "task.py", "tools"}


def test_the_python_that_has_pyqs_is_found(execute, lab, sshd):
    run = execute(lab + "server('s', base='far', python=None); node('n', processes=1)")
    assert results(run.succeed()) == SQUARES


def test_a_remote_server_with_a_host_can_be_dialled_with_our_key(execute, lab, sshd):
    text = f"server('s', '127.0.0.1', base='far', port={free_port()}, env={{'PYQS_HOME': '{sshd.home}/own'}})\n"
    server = execute(lab + text + "node('n', processes=1)", "--no-node")
    wait_until(lambda: "start a node with" in server.stderr)
    execute(lab + text + "node('n', processes=1)", "--no-server").succeed()
    assert results(server.succeed()) == SQUARES


def test_a_remote_server_that_cannot_start_says_why(execute, lab, write, bare_python, sshd):
    write("lab/broken.py", "1 / 0")
    sshd.alias("closed", Port=free_port())
    for options, status, message in [
        (f"python='{bare_python}'", 1, "the server on testbed: pyqs is not installed"),
        ("ssh='closed'", 1, "the server on closed: unreachable"),
        ("load='broken.py'", 2, "ZeroDivisionError"),
        ("load='missing.py'", 2, "cannot read"),
    ]:
        run = execute(lab + f"server('s', base='far', {options}); node('n')").wait()
        assert (run.status, message in run.stderr) == (status, True), run.stderr


def test_a_dropped_link_to_the_server_costs_no_output_and_no_rerun(stuck, lab, sshd, tmp_path):
    run = stuck(lab + "server('s', base='far'); node('n', processes=1)")
    sshd.stop()
    wait_until(lambda: "lost the link" in run.stderr)
    (tmp_path / "gate").touch()
    sshd.start()
    assert results(run.succeed()) == SQUARES
    assert run.stdout.count("computing") == 3


def test_ctrl_c_stops_a_remote_server_and_the_run_can_be_resumed(stuck, execute, lab, home, tmp_path):
    text = lab + "server('s', base='far'); node('n', base='far')"
    run = stuck(text)
    server = remote_server(home)
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait().status == 130
    assert not is_alive(server.pid)
    (tmp_path / "gate").touch()
    assert re.findall(r"computing (\d)", execute(text, "--resume", "--", "--gated").succeed()) == ["2"]


def test_sigterm_says_that_a_remote_servers_run_is_unfinished(stuck, lab):
    run = stuck(lab + "server('s', base='far'); node('n', base='far')")
    run.process.terminate()
    assert run.wait().status == 143
    assert run.stderr.count("stopped") == 1


def test_a_remote_node_alone_gives_up_on_a_server_that_never_comes(execute, lab):
    run = execute(lab + "node('n', base='far', patience=0.2)", "--no-server", "-p", free_port()).wait()
    assert run.status == 1
    assert "n on testbed: cannot reach a server" in run.stderr


def test_a_remote_server_ends_when_its_owner_has_been_gone_for_its_patience(stuck, lab, home, sshd, tmp_path):
    run = stuck(lab + "server('s', base='far', patience=0.2); node('n', processes=1)")
    server = remote_server(home)
    run.process.kill()
    wait_until(lambda: not is_alive(server.pid) and not list(sshd.tmp.iterdir()))


def test_the_run_ends_when_its_server_stays_out_of_reach(stuck, lab, sshd, tmp_path):
    run = stuck(lab + "server('s', base='far', patience=0.2); node('n', processes=1)")
    sshd.stop()
    assert run.wait().status == 1
    assert "the server on testbed: it is lost" in run.stderr


def test_a_flood_of_output_arrives_whole(execute, lab, write):
    write("lab/loud.py", "import pyqs\nmain = pyqs.define_server(lambda *_: [print(n) for n in range(200_000)])")
    assert execute(lab + "server('s', base='far', load='loud.py')").succeed().split() == list(map(str, range(200_000)))
