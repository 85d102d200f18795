"""A host's certificate. Guests know it by its fingerprint, so it needs no authority, no name and no end."""

import hashlib
import ssl
from datetime import UTC, datetime
from pathlib import Path

from .store import PairingError, folder, write_privately


def _file() -> Path:
    return folder() / "certificate.pem"


def create_if_missing() -> None:
    """Makes a key and a self-signed certificate. Call it under the pairings' lock."""
    if _file().exists():
        return
    # The proxy itself never needs this library in its memory.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hostler")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.now(UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_privately(_file(), key_pem + certificate.public_bytes(pem))


def own_fingerprint() -> str | None:
    """Returns the SHA-256 of this machine's certificate, if it has one that can be read."""
    try:
        _, header, rest = _file().read_text().partition(ssl.PEM_HEADER)
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(header + rest)).hexdigest()
    except (OSError, ValueError):
        return None


def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(_file())
    except OSError:
        raise PairingError(f"{_file()} is missing or damaged. Delete it, and pair the machines again.") from None
    return context
