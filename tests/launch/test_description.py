import re

import pytest

from pyqs import Node
from pyqs.errors import UsageError
from pyqs.launch import hosts
from pyqs.launch.sbatch import sbatch_flags
from pyqs.launch.ssh.destination import Destination
from pyqs.node.settings import NodeSettings


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("lab1", (None, "lab1", None)),
        ("me@uni.example@lab1.example:2222", ("me@uni.example", "lab1.example", 2222)),
        ("[::1]:22", (None, "::1", 22)),
        ("me@::1", ("me", "::1", None)),
        ("lab1\r\n", (None, "lab1", None)),
    ],
)
def test_destinations(text, parts):
    assert Destination.parse(text) == parts


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"ssh": text}, "not an SSH host") for text in ("", "-V", "a b", "a;b", "a:0", "a:port", 5)),
        ({"processes": 0}, "a whole number from 1 up"),
        ({"ssh": "a", "ssh_client": "putty"}, "asyncssh"),
        ({"ssh": "a", "ssh_config": "nowhere"}, "no SSH configuration"),
        ({"ssh_client": "ssh"}, "need a host"),
        ({"env": {"A B": "c"}}, "`env`"),
        ({"env": {"A": None}}, "`env`"),
        ({"gpus": "0,1"}, "a count or a list of ids"),
        ({"nice": "5"}, "`nice`"),
        ({"count": 2}, "give `slurm` too"),
        ({"slurm": {}, "count": 0}, "`count`"),
        ({"slurm": "-p main"}, "a dict"),
        ({"slurm": {"nodes": 2}}, "with `count`"),
        ({"slurm": {"wrap": "x"}}, "leave that out"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(UsageError, match=words):
        Node(**options)


def test_numpys_whole_numbers_count_processes_and_gpus():
    two = pytest.importorskip("numpy").int64(2)
    settings = NodeSettings.from_line(Node(processes=two, gpus=two).settings(":1", None).to_line())
    assert (settings.processes, settings.gpus) == (2, 2)


def test_sbatch_flags():
    options = {"cpus_per_task": 2, "--mem": "1G", "p": "a b", "exclusive": True, "qos": None, "exclude": ["x", "y"]}
    assert sbatch_flags(options) == ["--cpus-per-task=2", "--mem=1G", "-p", "a b", "--exclusive", "--exclude=x,y"]


def test_the_sample_names_no_host_until_it_is_uncommented():
    path = hosts.write_sample()
    assert hosts.named_hosts() == {}
    path.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", path.read_text()))
    hosts.write_sample()
    assert hosts.resolve(Node(ssh="batch")).count == 4
    node = hosts.resolve(Node(ssh="lab1", processes=2, env={"A": "b"}))
    assert (node.ssh, node.processes, node.nice) == ("me@lab1.example.org:22", 2, 10)
    assert node.env == {"OMP_NUM_THREADS": "1", "A": "b"}


def test_a_file_as_users_save_it():
    hosts.hosts_file().write_bytes(b"\xef\xbb\xbf\r\n[Lab]\r\n\r\nProcesses = 3\r\n")
    assert hosts.resolve(Node(ssh="lab")) == Node(ssh="Lab", processes=3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[lab", "must be TOML"),
        ("[lab]\nprocess = 2", "did you mean `processes`"),
        ("[lab]\nprocesses = 'two'", r"hosts.toml, \[lab\]: .*`processes`"),
        ("[lab.example]\nnice = 1", "needs quotes"),
        ("nice = 1", "must come after"),
        ("version = 2", "upgrade"),
        ("version = '1'", "must be a whole number"),
    ],
)
def test_a_wrong_file(text, words):
    hosts.hosts_file().write_text(text)
    with pytest.raises(UsageError, match=words):
        hosts.resolve(Node(ssh="lab"))
