"""Keys, sockets, the Pyro5 endpoint and what travels through it."""
