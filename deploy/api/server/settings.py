"""Where and how `outrider serve` listens. Under `serve run`, Serve's `http_options` take their place."""

import ssl
from typing import Annotated, NoReturn, Self

from pydantic import AfterValidator, Field, model_validator

from ....engine.config.validation.paths import AbsolutePath
from ....engine.config.validation.schema import FieldError, OptionSchema


def _readable(path: str) -> str:
    try:
        with open(path, "rb"):
            return path
    except OSError as error:
        raise ValueError(f"cannot read {path} ({error.strerror}).") from None


_File = Annotated[AbsolutePath, AfterValidator(_readable)]


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would ask at the terminal, which the ingress does not have."""
    raise FieldError("ssl_keyfile", "has a passphrase. Remove it with `openssl pkey`.")


def _load_certificates(context: ssl.SSLContext, name: str, path: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise FieldError(name, f"{path} holds no certificate in PEM format.") from None


class ListenSettings(OptionSchema):
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on")
    ssl_keyfile: _File | None = Field(None, description="the certificate's private key, in PEM format")
    ssl_certfile: _File | None = Field(None, description="serve HTTPS with this certificate chain, in PEM format")
    ssl_ca_certs: _File | None = Field(None, description="the authorities that sign clients' certificates")
    ssl_cert_reqs: int = Field(0, ge=0, le=2, description="clients' certificates: 0 not asked, 1 optional, 2 required")
    ssl_ciphers: str | None = Field(None, description="the ciphers for TLS 1.2, as OpenSSL lists them")

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise FieldError(name, "needs ssl_certfile, the server's own certificate.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise FieldError("ssl_cert_reqs", "needs ssl_ca_certs, to check clients' certificates against.")
        self.ssl_context()
        return self

    def ssl_context(self) -> ssl.SSLContext | None:
        if not self.ssl_certfile:
            return None
        # A chain that does not load gives one error for both files, so the certificate is tried alone first.
        _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "ssl_certfile", self.ssl_certfile)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, _refuse_passphrase)
        except ssl.SSLError as error:
            if not self.ssl_keyfile:
                raise FieldError("ssl_certfile", "needs ssl_keyfile, since it does not hold its own key.") from None
            cause = (error.reason or "no key in PEM format").lower().replace("_", " ")
            raise FieldError("ssl_keyfile", f"does not fit the certificate in ssl_certfile ({cause}).") from None
        if self.ssl_ca_certs:
            _load_certificates(context, "ssl_ca_certs", self.ssl_ca_certs)
        if self.ssl_ciphers:
            try:
                context.set_ciphers(self.ssl_ciphers)
            except ssl.SSLError:
                raise FieldError("ssl_ciphers", "names no cipher that is known. See `openssl ciphers`.") from None
        context.verify_mode = ssl.VerifyMode(self.ssl_cert_reqs)
        return context
