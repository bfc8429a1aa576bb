"""Running a node in this process."""

import logging
import os
import shutil
import socket
import tempfile

from pyqs.errors import Error, UsageError
from pyqs.node import resources
from pyqs.node.settings import NodeSettings
from pyqs.node.supervisor import Supervisor

log = logging.getLogger("pyqs")


def run(settings: NodeSettings) -> int:
    """Returns the exit status. This forks, so the process must have no other thread."""
    settings.host = settings.host or socket.gethostname()
    settings.processes = settings.processes or resources.usable_cores()
    scratch = tempfile.mkdtemp(prefix="pyqs-node-")
    try:
        for path in settings.load:
            if not os.path.isfile(path):
                raise UsageError(f"there is no file {path} to load")
        return Supervisor(settings, scratch).run()
    except Error as error:
        log.error("%s", error)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
