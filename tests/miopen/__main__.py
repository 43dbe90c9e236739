"""Runs the conformance suite and this folder's tests on the real MIOpen over the HIP double.

Arguments go to pytest, except --heavy, which runs the slow tests instead.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.miopen import reports, stack
from tests.miopen.packages import UnobtainableError

HEAVY = "slow"
# Tuning it with the reference kernels outlasts the timeout of the tests' clients.
TOO_HEAVY = "pytorch-31690"


def main(arguments):
    try:
        python, environment = stack.prepare()
    except UnobtainableError as error:
        print(f"{'!' * 100}\nSKIPPED: the MIOpen engine is NOT tested, since Debian's libmiopen1 cannot be had:")
        print(f"{error}\n{'!' * 100}")
        return 0
    chosen = ["-k", HEAVY, "--timeout=3600"] if "--heavy" in arguments else ["-k", f"not ({HEAVY} or {TOO_HEAVY})"]
    options = ["-n2", "--engine=miopen", "-o", "testpaths=tests/conformance tests/miopen", *chosen]
    with tempfile.TemporaryDirectory() as name:
        # MIOpen leaves lock files in TMPDIR.
        environment |= {"HIP_DOUBLE_REPORTS": name, "TMPDIR": name}
        command = [python, "-P", "-m", "pytest", *options, *(each for each in arguments if each != "--heavy")]
        status = subprocess.run(command, env=os.environ | environment).returncode
        # The tuner passes over a candidate that fails, so the tests alone would not show every fault.
        complaints, folder = reports.complaints(Path(name)), Path(name)
        launches = sum(reports.tally(folder, file.stem)["launches_ever"] for file in folder.glob("*.tally"))
    print(*complaints[:20], f"HIP double: {launches} kernel launches, {len(complaints)} faults and leaks", sep="\n")
    return status or bool(complaints)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
