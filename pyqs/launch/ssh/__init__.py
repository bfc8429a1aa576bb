"""Two ways to get a byte stream to a command on an SSH host: the `ssh` program and asyncssh."""
