"""Reads and reloads the token file and the TLS files. No error message quotes their content."""

import codecs
import logging
import re
import ssl
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from convserve.server.common.config import Config
from convserve.server.common.errors import StartupError

_MIN_TOKEN = 16
_POLL_SECONDS = 0.2
_LINE = re.compile(r"(?P<name>[\w.@-]{1,64})\s+(?P<token>[!-~]+)(?:\s+#.*)?")

log = logging.getLogger(__name__)


class Certificates(NamedTuple):
    key: bytes
    chain: bytes
    client_ca: bytes | None
    # The same, for TCP lanes.
    context: ssl.SSLContext


class CredentialFiles:
    """The last valid tokens and certificates. The supervisor reloads too, for new front ends to inherit."""

    def __init__(self, config: Config) -> None:
        self.tokens: dict[str, str] = {}
        self.certificates: Certificates | None = None
        self._watchers: list[_FileWatcher] = []
        self._last_poll = 0.0
        if token_file := config.token_file:
            self._watchers.append(_FileWatcher([token_file], lambda: setattr(self, "tokens", read_tokens(token_file))))
        if config.tls_cert:
            paths = list(filter(None, (config.tls_cert, config.tls_key, config.tls_client_ca)))
            self._watchers.append(_FileWatcher(paths, lambda: setattr(self, "certificates", read_certificates(config))))

    def refresh(self, should_log: bool) -> None:
        if time.monotonic() - self._last_poll >= _POLL_SECONDS:
            self._last_poll = time.monotonic()
            for watcher in self._watchers:
                watcher.poll(should_log)


class _FileWatcher:
    def __init__(self, paths: Sequence[Path], read: Callable[[], object]) -> None:
        self._paths = paths
        self._read = read
        self._seen = self._loaded = self._failed = self._state()
        read()

    def poll(self, should_log: bool) -> None:
        """Reloads only once a change has lasted from one poll to the next, since a file may be half written."""
        state, before = self._state(), self._seen
        self._seen = state
        if state == before != self._loaded:
            try:
                self._read()
            except StartupError as error:
                if should_log and state != self._failed:
                    log.error("the earlier credentials stay in force: %s", error)
                self._failed = state
            else:
                self._loaded = state
                if should_log:
                    log.info("%s has been read again", self._paths[0])

    def _state(self) -> list[tuple[int, ...]]:
        try:
            return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(Path.stat, self._paths)]
        except OSError:
            return []


def check(config: Config, is_private: bool) -> None:
    if bool(config.tls_cert) != bool(config.tls_key) or (config.tls_client_ca and not config.tls_cert):
        raise StartupError("TLS needs both --tls-cert and --tls-key, and --tls-client-ca needs TLS")
    if config.tls_cert:
        read_certificates(config)
    if config.token_file:
        if not read_tokens(config.token_file):
            raise StartupError(f"{config.token_file} holds no token; write one line per client: NAME TOKEN")
        if config.token_file.stat().st_mode & 0o006:
            log.warning("every user of this machine can use %s; restrict it with chmod", config.token_file)
    if is_private:
        return
    if config.token_file or config.tls_client_ca:
        if not config.tls_cert:
            log.warning("without --tls-cert, tokens and tensors cross the network in the clear")
    elif config.insecure:
        log.warning("listening on %s with no authentication: anyone who can reach it can use it", config.listen)
    else:
        raise StartupError(
            f"--listen {config.listen} is beyond loopback, so anyone who can reach it could use this server. "
            "Give --token-file or --tls-client-ca, or pass --insecure if the network is trusted"
        )


def read_tokens(path: Path) -> dict[str, str]:
    """Returns each token's name, by token."""
    content = _read("--token-file", path)
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    names: dict[str, str] = {}
    for number, line in enumerate(content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        match = _LINE.fullmatch(line.strip())
        if not match or len(match["token"]) < _MIN_TOKEN or match["token"].startswith("#"):
            raise StartupError(
                f"line {number} of {path} is not NAME TOKEN. A name has letters, digits and . _ @ -, and a token "
                f"{_MIN_TOKEN} or more ASCII characters with no space; `openssl rand -hex 32` makes one"
            )
        if names.setdefault(match["token"], match["name"]) != match["name"]:
            raise StartupError(f"line {number} of {path} gives another name to the token of an earlier line")
    return names


def read_certificates(config: Config) -> Certificates:
    """gRPC would only say that it cannot listen, so Python's ssl looks at them first."""
    cert, key, client_ca = config.tls_cert or Path(), config.tls_key or Path(), config.tls_client_ca
    contents = _read("--tls-key", key), _read("--tls-cert", cert)
    authorities = _read("--tls-client-ca", client_ca) if client_ca else None

    def refuse_password() -> NoReturn:
        raise StartupError(f"--tls-key {key} is encrypted; decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # A resumed session would skip the check of the client's certificate.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError:
        raise StartupError(f"{cert} and {key} are not a certificate and its own key, in PEM") from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError:
        raise StartupError(f"--tls-client-ca {client_ca} holds no certificate in PEM") from None
    return Certificates(*contents, authorities, context)


def _read(flag: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # A token that was given in place of its file's name must not reach the log.
        named = f"{flag} {path}" if len(path.parts) > 1 or path.suffix else flag
        raise StartupError(f"{named} cannot be read: {error.strerror}") from None
