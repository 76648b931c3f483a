"""Ends, failures, sends and recvs on gloo, none of which torch records before 2.16.

A kernel on each `c10d::` operator sees the op start. Its end is seen by whoever waits for it in Python, or
by a thread that polls the unfinished asynchronous ones. A callback on the op's future would be more exact,
but it makes gloo's own thread take the GIL: that deadlocks a caller that waits while holding it, and aborts
the process if the op ends while Python shuts down.
"""
