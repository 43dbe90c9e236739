"""Authentication: finds the caller's identity from a bearer token or a client certificate."""

import hmac
import secrets
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from convserve.core.errors import UnauthenticatedError
from convserve.server.common.config import Config
from convserve.server.common.credentials import Certificates, CredentialFiles

_CERTIFICATE_NAMES = ("x509_common_name", "x509_subject_alternative_name", "x509_subject")


class Caller(NamedTuple):
    # Empty if the server does not authenticate.
    identity: str = ""
    # A keyed hash of the caller's token, which is of no use outside this process.
    digest: bytes = b""


# No token has this digest, so `confirm` refuses it.
_UNIDENTIFIED = Caller("", b"\0")


class Authenticator:
    def __init__(self, config: Config, credentials: CredentialFiles) -> None:
        self._config = config
        self._credentials = credentials
        self._key = secrets.token_bytes(32)
        self._identities: dict[bytes, str] = {}
        # The tokens and certificates in force.
        self._tokens: dict[str, str] | None = None
        self._certificates: Certificates | None = None
        self.refresh()

    def server_credentials(self) -> grpc.ServerCredentials | None:
        if first := self._new_certificates():
            return grpc.dynamic_ssl_server_credentials(first, self._new_certificates, bool(self._config.tls_client_ca))
        return None

    def tls_context(self) -> ssl.SSLContext | None:
        """For a TCP lane's handshake."""
        certificates = self._credentials.certificates
        return certificates.context if certificates else None

    def refresh(self) -> bool:
        """Reloads the credential files, and returns whether the tokens have changed."""
        self._credentials.refresh(should_log=False)
        if (tokens := self._credentials.tokens) is self._tokens:
            return False
        self._tokens = tokens
        self._identities = {self._digest(token): f"token:{name}" for token, name in tokens.items()}
        return True

    def identify(self, context: Any) -> Caller:
        """Never raises: `confirm` refuses a caller who could not be identified."""
        if self._config.token_file:
            with suppress(UnauthenticatedError):
                return self.by_token(context.invocation_metadata())
            return _UNIDENTIFIED
        if self._config.tls_client_ca:
            properties = context.auth_context()
            for field in _CERTIFICATE_NAMES:
                if name := next(iter(properties.get(field, ())), b""):
                    return Caller(f"cert:{name.decode(errors='backslashreplace')}")
            return _UNIDENTIFIED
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
        """Checks that the caller's token is still valid, since a stream or a lane may outlast it."""
        if not self.knows(caller):
            raise UnauthenticatedError("the token has been withdrawn, or the certificate has no name")

    def knows(self, caller: Caller) -> bool:
        return not caller.digest or self._identities.get(caller.digest) == caller.identity

    def _digest(self, token: str) -> bytes:
        return hmac.digest(self._key, token.encode(errors="replace"), "sha256")

    def _new_certificates(self) -> Any:
        """gRPC asks before each handshake, on a thread of its own. None keeps what it has."""
        latest = self._credentials.certificates
        if latest is None or latest is self._certificates:
            return None
        self._certificates = latest
        return grpc.ssl_server_certificate_configuration([(latest.key, latest.chain)], latest.client_ca)
