"""The tuple space. It does no I/O, reads no clock and knows nothing about tasks or pickles."""
