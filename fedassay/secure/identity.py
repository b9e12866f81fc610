"""A party's key and self-signed certificate. Peers pin the certificate; there is no authority."""

import datetime
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID


@dataclass(frozen=True)
class Identity:
    """`path` holds the private key and the certificate; `certificate` is public, as DER."""

    path: Path
    certificate: bytes


def create_identity(path: Path, *, lifetime: datetime.timedelta) -> Identity:
    """Make a new key in a file that only its owner can read."""
    key = ec.generate_private_key(ec.SECP256R1())
    # OpenSSL looks trusted certificates up by subject, so no two may share one.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedassay {secrets.token_hex(12)}")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        file.write(certificate.public_bytes(pem))
    return Identity(path, certificate.public_bytes(serialization.Encoding.DER))
