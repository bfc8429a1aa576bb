from pyqs.launch import hosts
from tests.support import ROOT


def name_as_lab(sshd):
    hosts.hosts_file().write_text(f'[lab]\nssh = "testbed"\nssh_config = "{sshd.config}"')


def test_ssh(sshd, start):
    name_as_lab(sshd)
    assert "There are 17984 primes" in start("python", ROOT / "examples/ssh/primes.py", "lab").succeed()


def test_slurm(login_node, start):
    name_as_lab(login_node)
    assert start("python", ROOT / "examples/slurm/pi.py", "lab").succeed() == "pi is about 3.14\n"
