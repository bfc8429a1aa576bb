from tests.testbed.network import make_namespace  # noqa: F401
from tests.testbed.slurm import login_node, slurm, slurm_cluster  # noqa: F401
from tests.testbed.sshd import bare_python, make_sshd, sshd  # noqa: F401
