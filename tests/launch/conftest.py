from tests.testbed.sshd import bare_python, make_sshd, sshd  # noqa: F401
