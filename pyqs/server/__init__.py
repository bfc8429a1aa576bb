"""The server: who gets which task, and what becomes of it.

`records`, `ledger`, `scheduler` and `dispatcher` are the rules: they do no I/O and are told the time.
The desks turn remote calls into their events, and `hub` puts it all on one thread.
"""
