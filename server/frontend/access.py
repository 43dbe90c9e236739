"""Who is calling. The files of tokens and certificates are read again when they change."""

import hmac
import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from convserve.core.errors import UnauthenticatedError
from convserve.server.config import Config, StartupError
from convserve.server.credentials import read_certificates, read_tokens

_CERTIFICATE_NAMES = ("x509_common_name", "x509_subject_alternative_name", "x509_subject")

log = logging.getLogger(__name__)


class Caller(NamedTuple):
    # Empty where the server asks for none.
    identity: str = ""
    # Of its token, and of no use outside this process.
    digest: bytes = b""


_NOBODY = Caller("", b"\0")


class Access:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._key = secrets.token_bytes(32)
        self._identities: dict[bytes, str] = {}
        self._new_certificates: grpc.ServerCertificateConfiguration | None = None
        self._watches: list[_Watch] = []
        if config.token_file:
            self._watches.append(_Watch([config.token_file], self._read_tokens))
            self._read_tokens()

    def server_credentials(self) -> grpc.ServerCredentials | None:
        config = self._config
        if not config.tls_cert:
            return None
        paths = filter(None, (config.tls_cert, config.tls_key, config.tls_client_ca))
        self._watches.append(_Watch(list(paths), self._read_certificates))
        first = self._read_certificates()
        return grpc.dynamic_ssl_server_credentials(first, self._take_certificates, bool(config.tls_client_ca))

    def refresh(self) -> None:
        for watch in self._watches:
            watch.look()

    def identify(self, context: Any) -> Caller:
        """One who cannot be identified is refused by `confirm`."""
        if self._config.token_file:
            with suppress(UnauthenticatedError):
                return self.by_token(context.invocation_metadata())
            return _NOBODY
        if self._config.tls_client_ca:
            properties = context.auth_context()
            for field in _CERTIFICATE_NAMES:
                if name := next(iter(properties.get(field, ())), b""):
                    return Caller(f"cert:{name.decode(errors='backslashreplace')}")
            return _NOBODY
        return Caller()

    def by_token(self, metadata: Iterable[tuple[str, Any]] | None) -> Caller:
        scheme, _, token = next((value for key, value in metadata or () if key == "authorization"), "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "this server needs a token. Set CONVSERVE_TOKEN, or send the metadata 'authorization: Bearer TOKEN'"
            )
        digest = self._digest(token.strip())
        # Every token is compared, and by a digest of one length.
        found = [identity for known, identity in self._identities.items() if hmac.compare_digest(known, digest)]
        if not found:
            raise UnauthenticatedError("the token is not one that this server knows")
        return Caller(found[0], digest)

    def confirm(self, caller: Caller) -> None:
        """A stream or a lane may outlast its token."""
        if caller.digest and self._identities.get(caller.digest) != caller.identity:
            raise UnauthenticatedError("the token has been withdrawn, or the certificate has no name")

    def _digest(self, token: str) -> bytes:
        return hmac.digest(self._key, token.encode(errors="replace"), "sha256")

    def _read_tokens(self) -> None:
        names = read_tokens(self._config.token_file or Path())
        self._identities = {self._digest(token): f"token:{name}" for token, name in names.items()}

    def _read_certificates(self) -> grpc.ServerCertificateConfiguration:
        key, chain, client_ca = read_certificates(self._config)
        self._new_certificates = grpc.ssl_server_certificate_configuration([(key, chain)], client_ca)
        return self._new_certificates

    def _take_certificates(self) -> Any:
        """gRPC asks before each handshake, on a thread of its own. None keeps what it has."""
        found, self._new_certificates = self._new_certificates, None
        return found


class _Watch:
    def __init__(self, paths: Sequence[Path], read: Callable[[], object]) -> None:
        self._paths = paths
        self._read = read
        self._seen = self._taken = self._state()

    def look(self) -> None:
        """A change is taken once it has stood from one look to the next, since it may be half written."""
        state, before = self._state(), self._seen
        self._seen = state
        if state == before != self._taken:
            self._taken = state
            try:
                self._read()
                log.info("%s has been read again", self._paths[0])
            except StartupError as error:
                log.error("the earlier credentials stay in force: %s", error)

    def _state(self) -> list[tuple[int, ...]]:
        try:
            return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(Path.stat, self._paths)]
        except OSError:
            return []
