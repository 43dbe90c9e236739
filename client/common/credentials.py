"""A client's token and TLS files."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_bool

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    authorities: bytes | None = None
    chain: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    # Where the chain and the key were read. Python's ssl takes them only from files.
    paths: tuple[str, str] | None = None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        return (("authorization", f"Bearer {self.token}"),) if self.token else None

    def open_channel(self, address: str, options: Any) -> grpc.Channel:
        if not self.tls:
            return grpc.insecure_channel(address, options)
        return grpc.secure_channel(
            address, grpc.ssl_channel_credentials(self.authorities, self.key, self.chain), options
        )

    def tls_context(self) -> ssl.SSLContext | None:
        """For TCP lanes."""
        if not self.tls:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.authorities:
            context.load_verify_locations(cadata=self.authorities.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        if self.paths:
            context.load_cert_chain(*self.paths, password=b"")
        return context


def parse_credentials(token: Any, tls: Any, ca_file: Any, cert_file: Any, key_file: Any) -> Credentials:
    """An argument that is None is read from its CONVSERVE_* variable."""
    token, ca_file, cert_file, key_file = (
        os.environ.get(f"CONVSERVE_{name}") if given is None else given
        for name, given in (("TOKEN", token), ("CA_FILE", ca_file), ("CERT_FILE", cert_file), ("KEY_FILE", key_file))
    )
    if token and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise InvalidArgumentError(
            "token must be a string of ASCII characters with no space: the token without its name"
        )
    if bool(cert_file) != bool(key_file):
        raise InvalidArgumentError("cert_file and key_file go together; give both or neither")
    if tls is None and (word := os.environ.get("CONVSERVE_TLS", "").strip()):
        tls = _BOOLEANS.get(word.lower(), word)
    if tls is not None and not parse_bool("tls", tls):
        return Credentials(token.strip() if token else None)
    contents = _read("ca_file", ca_file), _read("cert_file", cert_file), _read("key_file", key_file)
    _check_pem_files(ca_file, cert_file, key_file)
    paths = (os.path.abspath(cert_file), os.path.abspath(key_file)) if cert_file else None
    return Credentials(token.strip() if token else None, bool(tls or ca_file or cert_file), *contents, paths)


def _read(name: str, path: Any) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except (OSError, TypeError, ValueError) as error:
        # The message leaves out the path, which may be a private key that was given in place of its file's name.
        raise InvalidArgumentError(
            f"{name} cannot be read: {getattr(error, 'strerror', None) or 'give a path'}"
        ) from None


def _check_pem_files(ca_file: Any, cert_file: Any, key_file: Any) -> None:
    """Given a bad file, gRPC would only say that it cannot connect."""
    try:
        if ca_file:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
    except OSError:
        raise InvalidArgumentError(f"ca_file {ca_file} holds no certificate in PEM") from None
    try:
        if cert_file:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert_file, key_file, password=b"")
    except OSError:
        raise InvalidArgumentError(
            f"{cert_file} and {key_file} are not a certificate and its own unencrypted key, in PEM"
        ) from None
