"""Beanstalkd's and Gearman's protocols, served from the tuple space.

Each protocol has a codec (bytes to requests), a broker (its queues and their rules) and a session
(what one connection has done). None of them does I/O: `connection`, `gateway` and `store` do that for both.
"""
