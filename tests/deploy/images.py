"""Builds and runs images with no container engine and no registry. It needs root, on Debian."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.docs import ROOT
from tests.support.servers import children_of, eventually

# Arguments: the root, the folders for state and secrets, and then those of chroot.
_ENTER = """
root=$1 state=$2 secrets=$3; shift 3
ip link set lo up
mount --bind "$root" "$root"
mount --bind "$state" "$root/var/lib/convserve"
mount -t tmpfs tmpfs "$root/run"
cp -a "$secrets" "$root/run/secrets"
mount -o remount,ro "$root/run"
mount -t proc proc "$root/proc"
for name in null urandom; do touch "$root/dev/$name"; mount --bind "/dev/$name" "$root/dev/$name"; done
mount -o remount,bind,ro "$root"
exec chroot "$@"
"""


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def debian_source():
    """The mirror and the release that this host's apt uses."""
    listed = output_of("apt-get", "indextargets", "--format", "$(REPO_URI) $(CODENAME)", "Label: Debian")
    sources = [line.split() for line in listed.splitlines()]
    assert sources, "apt knows no Debian mirror: run apt-get update"
    mirror, release = min(sources, key=lambda source: len(source[1]))
    return mirror.rstrip("/"), release


def pip_settings():
    """Those by which this host reaches its index. The others name files that a build does not have."""
    listed = (line.partition("=") for line in output_of(sys.executable, "-m", "pip", "config", "list").splitlines())
    settings = {name.rpartition(".")[2]: value.strip("'") for name, _, value in listed}
    return {name: settings[name] for name in ("index-url", "trusted-host", "cert") if name in settings}


class Builder:
    def __init__(self, folder):
        self.folder = folder
        self.command = ["buildah", "--storage-driver=vfs", "--root", folder / "storage", "--runroot", folder / "run"]
        self.environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}

    def __call__(self, *arguments):
        return output_of(*self.command, *arguments, env=self.environment)

    def make_base(self):
        """Debian's Python, which like that of ROCm's images cannot make a virtual environment by itself."""
        mirror, release = debian_source()
        container = self("from", "scratch")
        root = Path(self("mount", container))
        # In a namespace, so that no mount outlives a failure.
        output_of("unshare", "--mount", "debootstrap", "--variant=minbase", "--include=python3", release, root, mirror)
        # These name this host or a mirror.
        for name in ("etc/apt/sources.list", "etc/hostname", "etc/resolv.conf", "var/log/bootstrap.log"):
            (root / name).unlink(missing_ok=True)
        for name in ("usr/lib/dpkg/methods", "usr/share/doc", "usr/share/man", "var/cache/apt", "var/lib/apt/lists"):
            shutil.rmtree(root / name)
            (root / name).mkdir()
        self("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self("commit", "--quiet", "--rm", container, "base")

    def build(self, accelerator, base="base"):
        """The host's ways to its mirrors are mounted, and so enter no layer. OCI's format has no health check."""
        settings, lent = pip_settings(), self.folder / "lent"
        lent.mkdir(exist_ok=True)
        shutil.copy(settings.get("cert", "/etc/ssl/certs/ca-certificates.crt"), lent / "authorities.pem")
        settings["cert"] = "/mnt/authorities.pem"
        (lent / "pip.conf").write_text("[global]\n" + "".join(f"{name}={value}\n" for name, value in settings.items()))
        (lent / "sources.list").write_text("deb {} {} main\n".format(*debian_source()))
        mounts = {lent: "/mnt", lent / "pip.conf": "/etc/pip.conf", lent / "sources.list": "/etc/apt/sources.list"}
        return subprocess.run(
            [
                *(*self.command, "build", "--pull-never", "--format=docker", f"--tag=convserve-{accelerator}"),
                *(f"--volume={source}:{target}:ro" for source, target in mounts.items()),
                *(
                    f"--build-arg=BASE={base}",
                    f"--build-arg=ACCELERATOR={accelerator}",
                    "--file=deploy/Dockerfile",
                    ".",
                ),
            ],
            cwd=ROOT,
            env=self.environment,
            capture_output=True,
            text=True,
        )


class Image:
    def __init__(self, builder, name):
        self._builder = builder
        self._container = builder("from", "--pull-never", name)
        self.root = Path(builder("mount", self._container))
        self.description = builder("inspect", "--type=image", name)
        self.config = json.loads(self.description)["Docker"]["config"]

    def run(self, *command):
        """By buildah, with no network."""
        command = ["unshare", "--net", *self._builder.command, "run", self._container, "--", *command]
        return subprocess.run(command, env=self._builder.environment, capture_output=True, text=True, timeout=60)

    @contextmanager
    def started(self, state, secrets, **variables):
        """As an engine would, which buildah does not: as PID 1, on a read-only root, with a loopback of its own."""
        if not state.exists():
            output_of("cp", "-a", self.root / "var/lib/convserve", state)
        group = (secrets / "tokens").stat().st_gid
        entry = [f"--userspec={self.config['User']}", f"--groups={group}", self.root, "env", "-i", *self.config["Env"]]
        entry += [f"{name}={value}" for name, value in variables.items()]
        namespaces = ["unshare", "--mount", "--net", "--pid", "--fork"]
        command = [*namespaces, "sh", "-ec", _ENTER, "sh", self.root, state, secrets, *entry]
        command += self.config["Entrypoint"] + self.config["Cmd"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield Container(process, entry, self.config["Healthcheck"]["Test"][1:])
            finally:
                for pid in children_of(process.pid) if process.poll() is None else ():
                    os.kill(pid, signal.SIGKILL)
                # pytest shows it if the test fails.
                print("" if process.stderr.closed else process.stderr.read())


class Container:
    def __init__(self, process, entry, health_check):
        self.process, self._entry, self._health_check = process, entry, health_check
        (self.pid,) = eventually(lambda: children_of(process.pid))

    def is_healthy(self):
        command = ["nsenter", f"--target={self.pid}", "--net", "--pid", "chroot", *self._entry, *self._health_check]
        return subprocess.run(command, capture_output=True, timeout=30).returncode == 0

    def on_its_network(self, *command):
        """A command of the host's."""
        return ["nsenter", f"--target={self.pid}", "--net", *map(str, command)]
