"""The real MIOpen over the HIP double: builds it in a cache, and writes a Python interpreter that runs on it."""

import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.miopen import packages

DOUBLE = Path(__file__).parent / "double"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "convserve-miopen")
ROOT = CACHE / "root"
INCLUDE = ROOT / "usr/include"
LIBRARIES = ROOT / "usr/lib" / str(sysconfig.get_config_var("MULTIARCH"))
GCC = ["gcc", "-D__HIP_PLATFORM_AMD__", "-idirafter", INCLUDE]

# What remains are the reference solvers, whose source is portable.
GPU_ONLY_SOLVERS = (
    "MIOPEN_DEBUG_CONV_FFT",
    "MIOPEN_DEBUG_CONV_GEMM",
    "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM",
    "MIOPEN_DEBUG_CONV_WINOGRAD",
    "MIOPEN_DEBUG_GCN_ASM_KERNELS",
    "MIOPEN_DEBUG_OPENCL_CONVOLUTIONS",
)


def prepare():
    """Returns the interpreter, and the environment that it needs."""
    CACHE.mkdir(parents=True, exist_ok=True)
    sources = b"".join(path.read_bytes() for path in (*sorted(DOUBLE.glob("*.[ch]")), Path(__file__)))
    rocm = CACHE / f"double-{hashlib.sha256(sources).hexdigest()[:12]}"
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ROOT.exists():
            packages.unpack(ROOT)
        if not (rocm / "lib/libMIOpen.so").exists():
            _build(rocm)
    (CACHE / "kernels").mkdir(exist_ok=True)
    return _interpreter(rocm), {
        "ROCM_PATH": str(rocm),
        "HIP_DOUBLE_COMPILER": shlex.join([os.path.realpath(sys.executable), "-IS", str(DOUBLE / "compiler.py")]),
        "HIP_DOUBLE_EMPTY_HEADERS": str(rocm / "include"),
        "HIP_DOUBLE_KERNELS": str(CACHE / "kernels"),
        # Find repeats a kernel for up to five of the device's seconds, which here would take most of the time.
        "HIP_DOUBLE_CLOCK_RATE": "20",
        "MIOPEN_EXPERIMENTAL_GCN_ASM_PATH": str(rocm / "clang"),
        **dict.fromkeys(GPU_ONLY_SOLVERS, "0"),
    }


def _build(rocm):
    """Laid out as a ROCm installation."""
    lib, miopen = rocm / "lib", LIBRARIES / "libMIOpen.so.1"
    for folder in (lib, rocm / "include/hip"):
        folder.mkdir(parents=True, exist_ok=True)
    for name in ("hip_runtime.h", "hip_fp16.h", "hip_bfloat16.h"):
        (rocm / "include/hip" / name).touch()
    # MIOpen looks for its assembler before it starts it, and popen.c steps in.
    (rocm / "clang").touch()

    def link(name, *inputs):
        options = ["-O2", "-Wall", "-Werror", "-Wno-unused-result", "-fcf-protection=none", "-fPIC", "-shared"]
        subprocess.run([*GCC, *options, f"-Wl,-soname,{name}", *inputs, "-o", lib / name], check=True)

    # The names and symbol versions are those that this MIOpen asks for.
    dynamic = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", miopen], text=True)
    hip, rocblas = (re.search(rf"\[({name}\.so\.\d+)\]", dynamic)[1] for name in ("libamdhip64", "librocblas"))
    imports = re.findall(r"UND ((?:hip|rocblas_)\w+)(?:@(\S+))?", dynamic)
    versions = {version: [name for name, its in imports if its == version] for _, version in imports if version}
    (rocm / "versions").write_text("".join(f"{each} {{ {'; '.join(names)}; }};\n" for each, names in versions.items()))
    stubs = (f'__attribute__((weak)) void {name}(void) {{ unsimulated("{name}"); }}\n' for name, _ in imports)
    (rocm / "stubs.c").write_text("void unsimulated(const char *);\n" + "".join(stubs))

    sources = [path for path in DOUBLE.glob("*.c") if path.name != "popen.c"]
    link(hip, *sources, rocm / "stubs.c", f"-Wl,--version-script={rocm / 'versions'},-Bsymbolic")
    # Its functions are in the runtime, which MIOpen loads too.
    link(rocblas, "-x", "c", os.devnull)
    link("popen.so", DOUBLE / "popen.c")
    for name, target in (("libamdhip64.so", hip), ("libMIOpen.so", miopen)):
        (lib / name).unlink(missing_ok=True)
        (lib / name).symlink_to(target)


def _interpreter(rocm):
    """This MIOpen needs a newer C library than the host's. It lies in the venv, so that Python finds its packages."""
    (loader,) = LIBRARIES.glob("ld-linux*")
    path = Path(sys.executable).with_name("python-on-hip-double")
    options = ["--library-path", f"{rocm / 'lib'}:{LIBRARIES}", "--preload", rocm / "lib/popen.so", "--argv0", path]
    command = shlex.join(map(str, [loader, *options, sys.executable]))
    # A server reckons with a GPU's speed, and would take a long kernel for a hang.
    path.write_text(f'#!/bin/sh\nCONVSERVE_HANG_SECONDS=3600 exec {command} "$@"\n')
    path.chmod(0o755)
    return path
