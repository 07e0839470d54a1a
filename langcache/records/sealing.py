"""Encrypts text for a reply's metadata, which applications store and stream to browsers."""

import os
from base64 import b64decode, b64encode

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

NONCE_BYTES = 12
"""The length that NIST SP 800-38D recommends for GCM."""


class Sealer:
    """AES-256-GCM, under a key that is derived from a secret for one purpose."""

    def __init__(self, secret: str | bytes, purpose: bytes) -> None:
        material = secret.encode() if isinstance(secret, str) else secret
        self._cipher = AESGCM(HKDF(SHA256(), 32, salt=None, info=purpose).derive(material))

    def seal(self, data: bytes, bound_to: bytes = b"") -> str:
        """Encrypt data, bound to a value that `unseal` must be given too."""
        nonce = os.urandom(NONCE_BYTES)
        return b64encode(nonce + self._cipher.encrypt(nonce, data, bound_to)).decode()

    def unseal(self, sealed: str, bound_to: bytes = b"") -> bytes | None:
        """Decrypt data. `None` if it is damaged, has another key or is bound to something else."""
        try:
            data = b64decode(sealed)
            return self._cipher.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], bound_to)
        except (ValueError, InvalidTag):
            return None
