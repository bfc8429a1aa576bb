"""The execute file's rules, with nothing started."""

import os

import pytest

from pyqs.cli.execute import server_parser
from pyqs.errors import UsageError
from pyqs.execute import file, node
from pyqs.execute.options import node_of, server_of

HEADER = "from pyqs.execute import *\n"


@pytest.fixture
def read(write):
    return lambda *lines: file.read(str(write("lab/execute.py", HEADER + "\n".join(lines))))


def names(entries):
    return [entry.name for entry in entries]


def test_base_inherits_a_copy_and_templates_do_not_start(read):
    plan = read(
        "groups = ['a']",
        "node('common', template=True, processes=2, nice=5, group=groups)",
        "groups.append('b')",
        "node('big', base='common', processes=8)",
        "node('common', nice=9)",
        "node('plain', base='common', nice=None)",
    )
    big, plain = (node_of(entry, plan.folder) for entry in plan.chosen_nodes(None))
    assert (big.processes, big.nice, list(big.group)) == (8, 5, ["a"])
    assert (plain.processes, plain.nice) == (2, None)


def test_a_repeated_name_amends_its_entry_and_moves_it_last(read):
    plan = read("server('a', 'here', load='x.py')", "server('b', load='y.py')", "server('a', port=1)")
    assert plan.server(None).name == "b"
    assert plan.server("a").options == {"host": "here", "load": "x.py", "port": 1}


def test_sets_nest_and_start_each_node_once(read):
    plan = read(
        "node('all', members=['pair', 'c', 'a'])",
        "node('pair', members=['a', 'b'])",
        "for name in 'abcd': node(name)",
    )
    assert names(plan.chosen_nodes(["all", "b"])) == ["a", "b", "c"]
    assert names(plan.chosen_nodes(None)) == ["a", "b", "c", "d"]


def test_defaults_merge_and_give_way_to_a_choice(read):
    plan = read(
        "server('s'); server('t', port=2); node('a'); node('b')",
        "default(server='t', port=1); default(node='b', log='logs')",
    )
    assert (plan.server(None).name, plan.server("s").name) == ("t", "s")
    assert (names(plan.chosen_nodes(None)), names(plan.chosen_nodes(["a"]))) == (["b"], ["a"])
    assert (plan.port(plan.server("s")), plan.port(plan.server("t"))) == (1, 2)
    assert plan.defaults["log"] == os.path.join(plan.folder, "logs")


def test_entries_and_defaults_can_be_cleared(read):
    plan = read(
        "server('s'); server('t'); node('a'); node('b'); default(node=['a'])",
        "clear_server('s'); clear_node('a'); default_clear('node')",
    )
    assert (plan.server(None).name, names(plan.chosen_nodes(None))) == ("t", ["b"])


def test_paths_start_at_the_file_unless_they_are_another_hosts(read, write, tmp_path):
    write("lab/task.py", "")
    write("lab/hosts.txt", "far")
    plan = read(
        "node('near', load='task.py', directory='.', python='env/bin/python')",
        "node('named', python='python3')",
        "node('far', ssh=open('hosts.txt').read(), load=['task.py'], directory='work', python='env/bin/python')",
        "server('near', load='server.py', journal='journal', log_level='info')",
        "server('far', base='near', ssh='far')",
    )
    lab = tmp_path / "lab"
    near, named, far = (node_of(entry, plan.folder) for entry in plan.chosen_nodes(None))
    assert near.load_files == far.load_files == [f"{lab}/task.py"]
    assert (near.directory, near.python, named.python) == (f"{lab}/.", f"{lab}/env/bin/python", "python3")
    assert (far.ssh, far.directory, far.python) == ("far", "work", "env/bin/python")
    near, far = (server_of(plan.server(name), plan.folder, server_parser) for name in ("near", "far"))
    assert near.argv() == [f"{lab}/server.py", f"--journal={lab}/journal", "--log-level=info", "--"]
    assert far.argv() == [f"{lab}/server.py", "--journal=journal", "--log-level=info", "--"]


def test_server_options_become_flags(read):
    plan = read("server('s', serve=True, no_journal=False, grace=1.5, args='--name \"a b\"')")
    spec = server_of(plan.server(None), plan.folder, server_parser)
    assert spec.argv() == ["--serve", "--grace=1.5", "--", "--name", "a b"]


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "execute.py"
    path.write_bytes(f"\ufeff{HEADER}\nnode('größe', processes=3)\n".replace("\n", "\r\n").encode())
    [entry] = file.read(str(path)).chosen_nodes(None)
    assert (entry.name, entry.options) == ("größe", {"processes": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node('a', proceses=2)", "line 2: there is no node option 'proceses'; did you mean 'processes'"),
        ("node('common'); node('a', base='comon')", "no node 'comon'; did you mean 'common'"),
        ("default(prot=1)", "no default 'prot'; did you mean 'port'"),
        ("default(server='x')", "no server 'x'"),
        ("node('a'); default(node=['x'])", "no node 'x'; choose from: a"),
        ("node('a'); node('unused', members=['x']); default(node='a')", "no node 'x'"),
        ("node('a', members=['b']); node('b', members=['a'])", "contains itself: a > b > a"),
        ("node('t', template=True); node('s', members=['t'])", "'t' is a template"),
        ("node('s', members=[], processes=1)", "takes nothing else"),
        ("node('s', members=[]); node('a', base='s')", "cannot be a base"),
        ("node('a'); node('b'); node('a', base='b')", "a node 'a' already"),
        ("node('a'); node('a', members=[])", "a node 'a' already"),
        ("node('a,b')", "no comma"),
        ("clear_server('x')", "no server 'x'"),
        ("1 / 0", "ZeroDivisionError"),
        ("node(", "SyntaxError"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("port=70000", "not a port"),
        ("host=13500", "host must be"),
        ("grace='soon'", "grace: invalid float"),
        ("log_level='loud'", "log_level: invalid choice"),
        ("serve='no'", "True or False"),
        ("journal=False", "needs a value"),
        ("load=3", "not int"),
    ],
)
def test_bad_values_name_their_server(read, option, message):
    plan = read(f"server('s', {option})")
    with pytest.raises(UsageError, match=f"server 's': .*{message}"):
        server_of(plan.server(None), plan.folder, server_parser)


def test_the_calls_say_where_they_belong():
    with pytest.raises(UsageError, match="pyqs-execute FILE"):
        node("a")
