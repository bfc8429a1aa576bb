"""A node: a supervisor over worker processes.

This code, and all that it imports, is sent to hosts where nothing is installed. It may import only
the standard library, Pyro5, serpent, cloudpickle and threadpoolctl.
"""
