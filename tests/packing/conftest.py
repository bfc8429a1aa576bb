import textwrap

import pytest

from tests.testbed.sshd import bare_python, make_sshd, sshd  # noqa: F401


@pytest.fixture(params=["local", "ssh"])
def run(request, script):
    """run(text) runs a script that has `Cluster`, with one worker: here, or on a host where nothing is installed."""
    where = "1"
    if request.param == "ssh":
        config = str(request.getfixturevalue("sshd").config)
        where = f"hosts=pyqs.Node(ssh='testbed', ssh_config={config!r}, processes=1)"
    preamble = f"import functools, pyqs\nCluster = functools.partial(pyqs.Cluster, {where})\n"
    return lambda text: script(preamble + textwrap.dedent(text)).succeed(30)
