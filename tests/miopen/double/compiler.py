"""Takes the place of MIOpen's compilers: builds a kernel's source for the CPU, and writes a code object that names it.

A source that g++ cannot build still gives a code object, and the runtime faults if a kernel of it is launched.
"""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

HEADERS = Path(__file__).parent
GCC = ["g++", "-std=c++17", "-w", "-fpermissive"]


def preprocessed(source, arguments):
    options = [each for each in arguments if each.startswith("-D")]
    options += ["-DIS_OPENCL"] * (source.suffix == ".cl")
    folders = [f"-I{folder}" for folder in (source.parent, os.environ["HIP_DOUBLE_EMPTY_HEADERS"])]
    command = [*GCC, "-E", "-P", *options, *folders, "-include", HEADERS / "dialects.hpp", "-x", "c++", source]
    return subprocess.run(command, capture_output=True, text=True).stdout


def with_entries(text):
    names = re.findall(r"\bKERNEL\b[^;{]*?\bvoid\s+(\w+)\s*\(", text)
    barriers = int("here.barrier()" in text)
    # An array in local memory is shared by a block's threads; a pointer to one is each thread's own.
    text = re.sub(r"\bLOCAL(?=\s+\w+\s+\w+\s*\[)", "static", text)
    entries = (f'extern "C" const entry {name}_entry = describe<{name}>({name}, {barriers});\n' for name in names)
    return re.sub(r"\b(KERNEL|LOCAL)\b", "", text) + "".join(entries)


def built(text):
    """Many processes ask for the same few libraries."""
    library = Path(os.environ["HIP_DOUBLE_KERNELS"], hashlib.sha256(text.encode()).hexdigest()[:32] + ".so")
    with open(library.with_suffix(".log"), "a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not library.exists():
            options = ["-O2", "-march=native", "-fwrapv", "-fno-strict-aliasing", "-fno-gnu-unique", "-fPIC", "-shared"]
            partial = library.with_suffix(".partial")
            command = [*GCC, *options, "-Wl,-Bsymbolic", "-x", "c++", "-", "-o", partial]
            if subprocess.run(command, input=text, text=True, stderr=log).returncode == 0:
                partial.rename(library)
    return library


def main(arguments):
    if "--version" in arguments:
        print("clang version 21.0.0\nTarget: amdgcn-amd-amdhsa")
        return
    target = re.search(r"gfx\w+", " ".join(arguments))
    sources = [Path(each) for each in arguments if each.endswith((".cpp", ".cl"))]
    library = built(with_entries(preprocessed(sources[0], arguments))) if sources else "/no/library"
    Path(arguments[arguments.index("-o") + 1]).write_text(f"{target and target[0]}\n{library}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
