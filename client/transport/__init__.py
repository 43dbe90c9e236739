"""Moves calls to one server. `base.py` has the protocol, and `connection.py` lists the transports in order."""
