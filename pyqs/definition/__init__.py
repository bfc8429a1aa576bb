"""A definition file and the `server` that it is given. All of it runs in the main thread."""
