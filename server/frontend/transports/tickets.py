"""Tickets. Any program may reach a lane's socket, so a lane needs a ticket, which only gRPC hands out."""

import hmac
import secrets

from convserve.server.requests.auth import Caller

NONCE_BYTES = 16
_SIGNATURE_BYTES = 32


class Tickets:
    """A ticket is a nonce, its caller, and the signature of both. Only the front end that made it knows it."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)

    def issue(self, caller: Caller) -> bytes:
        body = secrets.token_bytes(NONCE_BYTES) + f"{caller.digest.hex()} {caller.identity}".encode()
        return body + self._sign(b"ticket", body)

    def caller_of(self, ticket: bytes) -> Caller | None:
        body = ticket[:-_SIGNATURE_BYTES]
        if not hmac.compare_digest(ticket[-_SIGNATURE_BYTES:], self._sign(b"ticket", body)):
            return None
        digest, _, identity = body[NONCE_BYTES:].decode().partition(" ")
        return Caller(identity, bytes.fromhex(digest))

    def proof(self, challenge: bytes) -> bytes:
        """Shows a client that a socket leads to the front end which it asked."""
        return self._sign(b"proof", challenge)

    def _sign(self, purpose: bytes, message: bytes) -> bytes:
        return hmac.digest(self._key, purpose + message, "sha256")
