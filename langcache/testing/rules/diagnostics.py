"""A provider's own account of why a prompt did not extend an earlier one."""

from dataclasses import dataclass

from cachetools import LRUCache

from langcache.testing.prompt import Prompt, fingerprint


@dataclass(frozen=True)
class _Summary:
    """What is kept of a request, to explain a later one's miss."""

    aspects: dict[str, str]
    blocks: int
    digest: bytes
    tokens: int


class Comparisons:
    """Remembers the shape of recent prompts by their response's id."""

    def __init__(self) -> None:
        self._earlier: LRUCache[str, _Summary] = LRUCache(10_000)

    def remember(self, response_id: str, prompt: Prompt) -> None:
        """Keep a prompt's shape, for a later request to be compared with."""
        digest = prompt.digests[-1] if prompt.blocks else b""
        summary = _Summary(_aspects(prompt), len(prompt.blocks), digest, prompt.tokens)
        self._earlier[response_id] = summary

    def compare(self, response_id: str, prompt: Prompt) -> tuple[str | None, int] | None:
        """What changed first, if anything, and the earlier prompt's size. None if unknown."""
        earlier = self._earlier.get(response_id)
        if earlier is None:
            return None
        if prompt.digests[earlier.blocks - 1 : earlier.blocks] == [earlier.digest]:
            return None, earlier.tokens
        changed = (k for k, value in _aspects(prompt).items() if earlier.aspects.get(k) != value)
        return next(changed, "messages"), earlier.tokens


def _aspects(prompt: Prompt) -> dict[str, str]:
    aspects = {"model": prompt.model}
    for section in ("tools", "system"):
        aspects[section] = prompt.section_digest(section)
        aspects |= {k: fingerprint(v) for k, v in prompt.settings.get(section, {}).items()}
    return aspects
