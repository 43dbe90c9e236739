"""The files of tokens and certificates. No message here quotes what they hold."""

import codecs
import hashlib
import logging
import re
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from convserve.server.config import Config, StartupError

_SHORTEST_TOKEN = 16
_LINE = re.compile(r"(?:(?P<name>[\w.@-]{1,64})\s+)?(?P<token>[!-~]+)(?:\s+#.*)?")

log = logging.getLogger(__name__)


class Certificates(NamedTuple):
    key: bytes
    chain: bytes
    client_ca: bytes | None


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
    """The name of each token. One with no name is named after its digest."""
    content = _read("--token-file", path)
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    names: dict[str, str] = {}
    for number, line in enumerate(content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        match = _LINE.fullmatch(line.strip())
        if not match or len(match["token"]) < _SHORTEST_TOKEN or match["token"].startswith("#"):
            raise StartupError(
                f"line {number} of {path} is not NAME TOKEN. A name has letters, digits and . _ @ -, and a token "
                f"{_SHORTEST_TOKEN} or more ASCII characters with no space; `openssl rand -hex 32` makes one"
            )
        name = match["name"] or hashlib.sha256(match["token"].encode()).hexdigest()[:12]
        if names.setdefault(match["token"], name) != name:
            raise StartupError(f"line {number} of {path} gives another name to the token of an earlier line")
    return names


def read_certificates(config: Config) -> Certificates:
    """gRPC would only say that it cannot listen, so Python's ssl looks at them first."""
    cert, key, client_ca = config.tls_cert or Path(), config.tls_key or Path(), config.tls_client_ca
    found = Certificates(
        _read("--tls-key", key), _read("--tls-cert", cert), _read("--tls-client-ca", client_ca) if client_ca else None
    )

    def refuse_password() -> NoReturn:
        raise StartupError(f"--tls-key {key} is encrypted; decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except OSError:
        raise StartupError(f"{cert} and {key} are not a certificate and its own key, in PEM") from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
    except OSError:
        raise StartupError(f"--tls-client-ca {client_ca} holds no certificate in PEM") from None
    return found


def _read(flag: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        # A token that was given in place of its file's name must not reach the log.
        named = f"{flag} {path}" if len(path.parts) > 1 or path.suffix else flag
        raise StartupError(f"{named} cannot be read: {error.strerror}") from None
