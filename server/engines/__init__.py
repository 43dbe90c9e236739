"""Engines compute; `base` holds their contract and `registry` names them."""
