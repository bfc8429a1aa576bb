"""Running a node in this process."""

import logging
import os
import socket
import tempfile

from pyqs.errors import Error, UsageError, exit_status
from pyqs.files.disk import Disk
from pyqs.node import resources
from pyqs.node.settings import NodeSettings
from pyqs.node.supervisor import Supervisor
from pyqs.wire.siblings import SCRATCH_PREFIX

log = logging.getLogger("pyqs")


def run(settings: NodeSettings) -> int:
    """Returns the exit status. This forks, so the process must have no other thread."""
    if not log.handlers:  # a launcher has started it, and its messages mingle with others
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("pyqs-node: %(message)s"))
        log.addHandler(handler)
    settings.host = settings.host or socket.gethostname()
    settings.processes = settings.processes or resources.usable_cores()
    scratch = tempfile.mkdtemp(prefix=SCRATCH_PREFIX)
    try:
        for path in settings.load:
            if not os.path.isfile(path):
                raise UsageError(f"there is no file {path} to load")
        return Supervisor(settings, scratch).run()
    except Error as error:
        log.error("%s", error)
        return exit_status(error)
    finally:
        Disk().remove_if_possible(scratch)
