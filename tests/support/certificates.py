"""A private certificate authority, by the openssl command."""

import subprocess

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2")


class Authority:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        self.cert, self._key = self._make("authority")

    def issue(self, name):
        """The certificate's file and its key's."""
        extensions = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
        return self._make(name, "-CA", self.cert, "-CAkey", self._key, *extensions)

    def _make(self, name, *more):
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        command = ["openssl", "req", "-x509", *_NEW_KEY, "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *more]
        subprocess.run(command, check=True, capture_output=True)
        return cert, key
