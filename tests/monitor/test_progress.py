import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import textwrap
import threading

import pytest

from tests.monitor.running import write_definition
from tests.support import BIN, wait_until

COLUMNS = 100


class Terminal:
    """A program on a pseudo-terminal."""

    def __init__(self, folder, name, *args):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, COLUMNS, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        env = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
        self.process = subprocess.Popen([BIN / name, *map(str, args)], cwd=folder, env=env, **streams)
        os.close(theirs)
        self._written = b""
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError), open(self._ours, "rb", 0) as file:
            while data := file.read(65536):
                self._written += data

    @property
    def screen(self):
        """The lines that a person would see."""
        lines, column = [""], 0
        for token in re.findall(r"\x1b\[K|.", self._written.decode(errors="replace"), re.DOTALL):
            if token == "\n" or (column == COLUMNS and token not in ("\r", "\x1b[K")):
                lines.append("")
                column = 0
            if token == "\r":
                column = 0
            elif token == "\x1b[K":
                lines[-1] = lines[-1][:column]
            elif token != "\n":
                lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
                column += 1
        return [line.rstrip() for line in lines]

    def wait_for_bar(self, pattern):
        wait_until(lambda: re.fullmatch(pattern, self.screen[-1]), what=pattern)

    def finish(self):
        status = self.process.wait(30)
        self._reader.join(30)
        return status


@pytest.fixture
def on_terminal(tmp_path):
    terminals = []
    yield lambda *command: terminals.append(Terminal(tmp_path, *command)) or terminals[-1]
    for terminal in terminals:
        terminal.process.kill()
        terminal.finish()


def test_a_servers_bar_stays_below_what_hooks_print(write, on_terminal, tmp_path):
    write_definition(
        write,
        """
        import os, sys, time
        def chatty(server, result):
            print("begun", end="", flush=True)
            time.sleep(0.6)  # the bar is due twice meanwhile
            print(" and ended")
            logging.warning("logged")
        add(Task(fail, args=[1], on_error=lambda server, error: None))
        add(Task(gate, args=["a"], hook=chatty))
        add(Task(gate, args=["b"], hook=lambda server, result: os.system("echo from a child")))
        """,
    )
    write("early.py", "import builtins, logging; builtins.logging = logging; logging.basicConfig(format='%(message)s')")
    terminal = on_terminal("pyqs-server", "early.py", "server.py", "-p", 0, "--execute-node", 1)
    terminal.wait_for_bar(r" 33%\|█+.*\| 0/3 done, 1 failed, 1 running, .+ left, 1 node")
    (tmp_path / "a").touch()
    terminal.wait_for_bar(r" 66%.* 1/3 done, .*")
    assert terminal.screen[:-1] == ["begun and ended", "logged"]
    (tmp_path / "b").touch()
    assert terminal.finish() == 0
    assert "from a child" in terminal.screen
    assert re.fullmatch(r"100%\|█+\| 2/3 done, 1 failed, in 00:\d\d", terminal.screen[-2])


def test_the_bar_is_back_as_soon_as_a_line_is_printed(write, on_terminal):
    script = """
        import os, sys
        from pyqs.client.progress import Meter, Reading
        with Meter() as meter:
            meter.show(Reading(1, 0, 2))
            for number in range(100):
                print("line", number, file=sys.stderr if number % 2 else sys.stdout)
            os._exit(0)  # so that nothing else draws
    """
    terminal = on_terminal("python", write("script.py", textwrap.dedent(script)))
    assert terminal.finish() == 0
    assert terminal.screen[:-1] == [f"line {number}" for number in range(100)]
    assert re.fullmatch(r" 50%.* 1/2 done", terminal.screen[-1])


def test_a_pipe_gets_a_few_plain_lines(write, start, tmp_path):
    definition = write_definition(write, 'add(Task(abs, args=[1])); add(Task(gate, args=["a"], hook=show))')
    server = start("pyqs-server", definition, "-p", 0, "--execute-node", 1)
    silent = start("pyqs-server", definition, "-p", 0, "--execute-node", 1, "--no-progress", "--no-journal")
    wait_until(lambda: "progress" in server.stderr)
    (tmp_path / "a").touch()
    assert server.succeed() == silent.succeed() == "result a\n"
    assert re.fullmatch(
        r"progress: 50%, 1/2 done, 1 running, .+ left, 1 node\nprogress: 100%, 2/2 done, in 00:\d\d\n", server.stderr
    )
    assert silent.stderr == ""


def test_a_short_run_shows_nothing(script):
    program = script("""
        from pyqs.client.progress import Meter, Reading
        with Meter(quiet=60) as meter:
            meter.show(Reading(1, 0, 2))
    """)
    assert (program.succeed(), program.stderr) == ("", "")


MAP = """
import os, sys, time, pyqs

def halve(n):
    while n == 3 and not os.path.exists("gate"):
        time.sleep(0.01)
    return 2 // n

before = sys.stdout, sys.stderr
with pyqs.Cluster(1) as cluster:
    for result in cluster.map(halve, range(4), progress=True, return_exceptions=True):
        print(type(result).__name__)
assert (sys.stdout, sys.stderr) == before
"""


def test_a_maps_bar_stays_below_what_the_script_prints(write, on_terminal, tmp_path):
    terminal = on_terminal("python", write("script.py", MAP))
    terminal.wait_for_bar(r"halve:  75%\|.*\| 2/4 done, 1 failed, .* left.*")
    (tmp_path / "gate").touch()
    assert terminal.finish() == 0
    [bar] = [line for line in terminal.screen if "%" in line]
    assert re.fullmatch(r"halve: 100%\|█+\| 3/4 done, 1 failed, in 00:\d\d", bar)
    assert [line for line in terminal.screen if line != bar] == ["ZeroDivisionError", "int", "int", "int", ""]


def test_a_map_in_a_pipe_ends_with_a_plain_line(script, tmp_path):
    (tmp_path / "gate").touch()
    program = script(MAP)
    program.succeed()
    assert re.fullmatch(r"halve: 100%, 3/4 done, 1 failed, in 00:\d\d", program.stderr.splitlines()[-1])


def test_a_notebook_gets_one_output_that_is_updated(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    for variable in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(variable, str(tmp_path / variable))
    messages = []

    def heard(message):
        messages.append((message["msg_type"], message["content"].get("data", {}).get("text/plain")))
        if "75%" in str(messages[-1]):
            (tmp_path / "gate").touch()

    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        assert client.execute_interactive(MAP, output_hook=heard, timeout=60)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    kinds, texts = zip(*(message for message in messages if "display" in message[0]), strict=True)
    assert kinds.count("display_data") == 1
    assert re.fullmatch(r"halve: 100%\|█+\| 3/4 done, 1 failed, in 00:\d\d", texts[-1])
