"""The one key that guards what a reply carries, and what is derived from it."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from langcache.records.sealing import Sealer

Secret = str | bytes

PUBLIC = "public:"
"""Starts the name of an account that is no credential, such as a project's id."""
PLACEHOLDERS = frozenset({"EMPTY", "lm-studio", "not-needed", "ollama", "sk-no-key-required"})
"""The API keys that self-hosted servers tell everyone to use."""
SHORTEST_SECRET, FEWEST_SYMBOLS, FEWEST_WORDS = 16, 8, 7
"""Below these, a secret could be found by trial."""
NO_SUFFIX = "7f3a"
"""Of the block's tag, where workers share no key."""


class ReplyKey:
    """What is derived from one key. Without one, nothing can be sealed."""

    def __init__(self, material: bytes | None) -> None:
        self.sealer = Sealer(material, b"langcache appended record 2") if material else None
        derived = blake2b(material or b"", person=b"langcache tags").digest()
        self.suffix = derived[:4].hex() if material else NO_SUFFIX
        """Of the tag around appended text, which a user must not be able to guess."""
        self.seed = int.from_bytes(derived[8:16])
        """For the hashes of lines, which are short enough to be guessed."""
        self._naming = derived[16:] if material else None

    def name(self, public: bytes, private: str) -> str:
        """Name data in a reply. No guess at `private` can be tested: with no key, it is unused."""
        data = public + private.encode() if self._naming else public
        return blake2b(data, key=self._naming or b"", digest_size=8).hexdigest()


@lru_cache(maxsize=256)
def reply_key(material: Secret | None) -> ReplyKey:
    """Derive from the secret, or else the route's credential, or else the store's own key."""
    return ReplyKey(as_bytes(material) if material else None)


def is_credential(account: str) -> bool:
    """Whether what names an account is something that clients lack."""
    return bool(account) and not account.startswith(PUBLIC) and account not in PLACEHOLDERS


def checked_secrets(given: Secret | Sequence[Secret] | None) -> tuple[bytes, ...]:
    """Check the argument `secret`, and list its secrets, the current one first."""
    if given is None:
        return ()
    secrets: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for each in secrets:
        if not isinstance(each, Secret):
            kind = type(each).__name__
            raise TypeError(f"secret must be a str or bytes, or a list of them, not {kind}.")
    if not (secrets and all(each.strip() for each in secrets)):
        raise ValueError("secret is empty. Give a long, random one, or None to do without.")
    return tuple(map(as_bytes, secrets))


def is_weak(secret: bytes) -> bool:
    """Whether a secret is short, repetitive or a phrase of a few words."""
    words = secret.split()
    is_phrase = 1 < len(words) < FEWEST_WORDS and secret.isascii()
    return len(secret) < SHORTEST_SECRET or len(set(secret)) < FEWEST_SYMBOLS or is_phrase


def as_bytes(secret: Secret) -> bytes:
    """Encode a secret, even one from an environment variable that is not UTF-8."""
    return secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret
