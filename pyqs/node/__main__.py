"""How launchers start a node: its settings are the first line of standard input."""

import os
import sys

from pyqs.node.main import run
from pyqs.node.settings import NodeSettings

# Unbuffered, so that what follows the line is left for the lifeline to see.
with open(0, "rb", buffering=0, closefd=False) as stdin:
    line = stdin.readline()
status = run(NodeSettings.from_line(line)) if line else 0
sys.stderr.flush()
os._exit(status)  # the owner is waiting, and tearing the interpreter down takes longer than all else
