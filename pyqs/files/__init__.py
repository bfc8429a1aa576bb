"""Files that travel between nodes and the server."""
