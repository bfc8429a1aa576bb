"""pyqs-ssh against a real sshd."""

import sys

import pytest

from pyqs.launch import hosts
from pyqs.wire.keys import make_key
from tests.support import ROOT, wait_until
from tests.testbed.sshd import bare_python, free_port, make_sshd, sshd  # noqa: F401

SIMPLE = ROOT / "examples/simple"


@pytest.fixture
def host(sshd):  # noqa: F811
    return sshd


@pytest.fixture
def ssh(start, host):
    return lambda command, *args, **options: start("pyqs-ssh", command, "testbed", "-F", host.config, *args, **options)


def test_named_hosts_are_listed_shown_and_used(start, host):
    assert start("pyqs-ssh", "list").succeed() == ""
    hosts.hosts_file().write_text(f"[lab]\nssh = 'testbed'\nssh_config = '{host.config}'\nenv = {{ A = 'a' }}\n[other]")
    assert start("pyqs-ssh", "list").succeed() == "lab\nother\n"
    assert start("pyqs-ssh", "show", "LAB").succeed() == f'ssh: testbed\nssh_config: {host.config}\nenv: {{"A": "a"}}\n'
    assert start("pyqs-ssh", "execute", "lab", "--", "echo $A").succeed() == "a\n"
    unknown = start("pyqs-ssh", "show", "lap").wait()
    assert (unknown.status, "did you mean 'lab'" in unknown.stderr) == (2, True)


def test_environment_shows_the_directory_and_the_python(ssh, host):
    (host.home / "my work").mkdir()
    (host.home / "my work/data.csv").touch()
    shown = ssh("environment", "-d", "my work").succeed()
    assert f"directory: {host.home}/my work\nfiles:\n  data.csv\n" in shown
    assert f" {sys.version_info.major}.{sys.version_info.minor}." in shown
    assert "pyqs: not installed" in shown


@pytest.mark.parametrize("client", ["ssh", "asyncssh"])
def test_execute_passes_input_output_and_status(ssh, write, client):
    with write("input", "in\n").open() as text:
        run = ssh(
            "execute", "--ssh-client", client, "--setup", "export A=a", "--", "cat; echo $A >&2; exit 7", stdin=text
        )
    assert (run.wait().status, run.stdout, run.stderr) == (7, "in\n", "a\n")


def test_execute_keeps_separate_arguments_as_they_are(ssh):
    assert ssh("execute", "--", "printf", "%s|", "a b", "$HOME", "'; *", "--").succeed() == "a b|$HOME|'; *|--|"


@pytest.mark.parametrize("words", [["environment"], ["server", "--", SIMPLE / "server.py"], ["node", "--", ":1"]])
def test_a_bad_host_is_named_with_its_reason(ssh, words):
    run = ssh(words[0], "--setup", "echo no module; false", *words[1:]).wait()
    assert run.status == 1
    assert "testbed: `setup` failed" in run.stderr
    assert run.stderr.count("no module") == 1


@pytest.mark.parametrize(
    "words",
    [
        ["execute"],
        ["environment", "--", "x"],
        ["server", "--", "--prot"],
        ["server", "--", "no.py"],
        ["node", "--", "x"],
    ],
)
def test_a_wrong_call_ends_with_2_and_no_login(ssh, host, words):
    run = ssh(*words).wait()
    assert run.status == 2
    assert "Traceback" not in run.stderr
    assert "Accepted" not in (host.folder / "log").read_text()


def test_a_server_is_left_running_there(ssh, start, host):
    flags = "--python", sys.executable, "-o", "logs"
    uri = ssh("server", *flags, "--", SIMPLE / "server.py", "-p", 0, "--host", "127.0.0.1").succeed().strip()
    host.stop()
    start("pyqs-node", uri).succeed()
    [log] = host.home.glob("logs/*/server.log")
    wait_until(lambda: "Result is 32" in log.read_text())


def test_a_server_that_does_not_start_fails_the_command(ssh, write):
    run = ssh("server", "--python", sys.executable, "--", write("broken.py", "1 / 0"), "-p", 0).wait()
    assert (run.status, "ZeroDivisionError" in run.stderr) == (2, True)


def test_a_node_is_left_running_on_a_bare_host_and_waits_for_its_server(ssh, start, tmp_path):
    port = free_port()
    ssh("node", "-o", "logs", "--", f":{port}", "-l", SIMPLE / "task.py", "-P", "auto").succeed()
    assert start("pyqs-server", SIMPLE / "server.py", "-p", port).succeed() == "Result is 32\n"
    assert list(tmp_path.glob("logs/*/execute.log"))


def test_a_node_that_its_server_refuses_fails_the_command(ssh, start, tmp_path):
    (tmp_path / "other.pem").write_bytes(make_key())
    start("pyqs-server", SIMPLE / "server.py", "-p", 0, "--key", "other.pem", "--uri-file", "uri")
    wait_until((tmp_path / "uri").exists)
    run = ssh("node", "--", (tmp_path / "uri").read_text().strip()).wait()
    assert (run.status, "has another key" in run.stderr) == (1, True)
    start("pyqs-manage", "process", "stop").succeed()


def test_a_command_without_the_dashes_is_shown_the_right_form(ssh):
    assert "write: pyqs-ssh execute DEST -- COMMAND" in ssh("execute", "ls", "-la").wait().stderr


def test_show_says_what_is_wrong_with_a_value(start):
    hosts.hosts_file().write_text("[lab]\nprocesses = '3'")
    run = start("pyqs-ssh", "show", "lab").wait()
    assert (run.status, "`processes` must be" in run.stderr) == (2, True)
