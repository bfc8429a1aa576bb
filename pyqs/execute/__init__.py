"""The execute file: which server and which nodes make up a run. `pyqs-execute` reads it and starts them."""

from pyqs.execute.file import clear_node, clear_server, default, default_clear, node, server, usage

__all__ = ["clear_node", "clear_server", "default", "default_clear", "node", "server", "usage"]
