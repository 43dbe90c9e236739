"""Unpacks Debian's MIOpen into a folder, with a private apt state. Nothing is installed."""

import os
import re
import shutil
import subprocess

SUITE = "sid"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
HEADERS = ["libmiopen-dev", "libamdhip64-dev", "librocblas-dev"]
# The double takes the place of the runtime, rocBLAS and the compilers.
REPLACED = re.compile("hip|rocblas|clang")


class UnobtainableError(Exception):
    pass


def unpack(root):
    """`root` appears only once it is whole."""
    if not (shutil.which("apt-get") and os.path.exists(KEYRING)):
        raise UnobtainableError("this is not a Debian system")
    work = root.with_name("apt")
    shutil.rmtree(work, ignore_errors=True)
    for folder in ("lists/partial", "archives/partial", "root"):
        (work / folder).mkdir(parents=True)
    (work / "status").touch()
    (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {SUITE} main\n")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State": work,
        "Dir::State::status": work / "status",
        "Dir::Cache": work,
        "Acquire::Retries": 3,
        "APT::Update::Error-Mode": "any",
    }
    # The host's hooks would tidy the host's own cache.
    (work / "apt.conf").write_text("#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n")
    options = ["-c", work / "apt.conf", *(f"-o{name}={value}" for name, value in settings.items())]
    _apt("apt-get", *options, "update")
    needed = re.findall(r"Depends: (\S+)", _apt("apt-cache", *options, "depends", "libmiopen1"))
    libraries = [name for name in needed if not REPLACED.search(name)]
    _apt("apt-get", *options, "download", "libmiopen1", *HEADERS, *libraries, cwd=work)
    for package in work.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, work / "root"], check=True)
    (work / "root").rename(root)
    shutil.rmtree(work)


def _mirror():
    """The host's own. Its lists may never have been fetched, so it is known by its suite and not by its label."""
    targets = _apt("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)")
    with open("/etc/os-release") as release:
        suites = [*re.findall(r"(?m)^VERSION_CODENAME=(\w+)", release.read()), "stable", "testing", "unstable", SUITE]
    for suite, component, mirror in (line.split() for line in targets.splitlines() if len(line.split()) == 3):
        if suite in suites and component == "main":
            return mirror
    raise UnobtainableError("apt's sources name no Debian mirror")


def _apt(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"})
    if done.returncode:
        raise UnobtainableError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
