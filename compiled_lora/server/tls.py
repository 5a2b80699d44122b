"""The server's TLS context, which may follow its files as certificates are renewed."""

import asyncio
import logging
import ssl
from pathlib import Path
from typing import NoReturn

from uvicorn.config import create_ssl_context

from ..errors import ConfigError, quote
from .config import Tls

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1


class Certificates:
    """Reads the files for TLS into `context`. Raises ConfigError if they cannot be used."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._contents = self._read()
        self.context = self._new_context()

    async def follow(self) -> NoReturn:
        """Give new connections the files' latest contents that can be used."""
        reported = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                self._refresh()
                reported = None
            except (ConfigError, OSError) as error:
                if str(error) != reported:
                    logger.warning("the old certificate stays: %s", error)
                reported = str(error)

    def _refresh(self) -> None:
        if (contents := self._read()) == self._contents:
            return
        self._new_context()  # a trial, since a load that fails leaves a context without a key
        self.context.load_cert_chain(self._tls.certfile, self._tls.keyfile)
        if self._tls.ca_certs:
            self.context.load_verify_locations(self._tls.ca_certs)
        self._contents = contents
        logger.info("the certificate was read again")

    def _paths(self) -> dict[str, str]:
        tls = self._tls
        paths = {"certfile": tls.certfile, "keyfile": tls.keyfile, "ca-certs": tls.ca_certs}
        return {f"--ssl-{name}": path for name, path in paths.items() if path is not None}

    def _read(self) -> list[bytes]:
        contents = []
        for flag, path in self._paths().items():
            try:
                contents.append(Path(path).read_bytes())
            except OSError as error:
                raise ConfigError(f"cannot read {flag} {quote(path)}: {error.strerror}") from None
        return contents

    def _new_context(self) -> ssl.SSLContext:
        tls = self._tls
        try:
            return create_ssl_context(
                certfile=tls.certfile,
                keyfile=tls.keyfile,
                password=None,
                ssl_version=ssl.PROTOCOL_TLS_SERVER,
                cert_reqs=tls.cert_reqs,
                ca_certs=tls.ca_certs,
                ciphers=tls.ciphers,
            )
        except OSError as error:
            flags = " and ".join([*self._paths(), *["--ssl-ciphers"] * bool(tls.ciphers)])
            needs = "a PEM certificate and its own key, without a password"
            raise ConfigError(f"cannot use {flags}: {error}. TLS needs {needs}") from None
