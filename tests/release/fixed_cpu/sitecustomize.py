"""Gives the CPU engine one identity on every machine, since the keys of cache entries and bars hold its fingerprint."""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path


def fix_identity():
    from convserve.server.engines.engine import Engine

    init = Engine.__init__

    def init_with_fixed_identity(engine, *given):
        init(engine, *given)
        engine.info = replace(engine.info, device="any CPU", versions={"numpy": "2"}, processors=1)

    Engine.__init__ = init_with_fixed_identity


if "convserve.server.worker" in sys.orig_argv:
    fix_identity()
    # Python imports only the first sitecustomize on its path.
    if "SABOTAGE" in os.environ:
        runpy.run_path(str(Path(__file__).parents[2] / "support/saboteur/sitecustomize.py"))
