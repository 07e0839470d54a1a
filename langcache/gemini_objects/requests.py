"""Gemini's CachedContent objects on the wire: https://ai.google.dev/gemini-api/docs/caching"""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from langcache.gemini_objects.policy import Prefixes
from langcache.planning.hashing import encode
from langcache.planning.tables import PRIVATE
from langcache.providers.base import Json, without
from langcache.providers.failures import status_of
from langcache.providers.gemini import version

HEAD = ("systemInstruction", "tools", "toolConfig")
_MODEL_URL = re.compile(
    r"(.*?)/((projects/[^/]+/locations/[^/]+/)?(publishers/\w+/)?models/[^/]+)$"
)

Api = Callable[[str, str, Json], Any]
"""Sends a method, a URL and a body, with the credentials of the model's client."""


class CachedContent(NamedTuple):
    """An object that Gemini holds."""

    name: str
    url: str
    tokens: int | None
    api: Api

    def extend(self, seconds: int) -> None:
        """Keep the object for so many seconds from now."""
        self.api("patch", f"{self.url}?updateMask=ttl", {"ttl": f"{seconds}s"})

    def delete(self) -> None:
        """Delete the object, which ends its fee."""
        self.api("delete", self.url, {})

    def in_place_of(self, body: Json, count: int) -> Json:
        """Copy a request, with this object for its head and its first `count` contents."""
        rest = {"cachedContent": self.name, "contents": body["contents"][count:]}
        return without(body, *HEAD) | rest


def has_objects(model: str) -> bool:
    """Whether a Gemini model can use cache objects."""
    return 2.5 <= version(model) < 4


def prefixes_of(body: Json, scope: object) -> Prefixes:
    """Hash and size each prefix of a request. `scope` keeps accounts and tenants apart."""
    contents = body["contents"]
    pieces = [encode([scope, *map(body.get, HEAD)]), *map(encode, contents)]
    digests = list(accumulate(pieces, lambda a, b: xxh3_128_digest(a + b), initial=b""))[1:]
    # A request must keep some content, and an object may not end on a turn of the model's.
    storable = [n for n in range(len(contents)) if not n or contents[n - 1].get("role") != "model"]
    sizes = list(accumulate(map(len, pieces)))
    return Prefixes([PRIVATE + digest for digest in digests], sizes, storable[::-1])


def create(api: Api, model_url: str, body: Json, count: int, seconds: int) -> CachedContent:
    """Store a request's head and its first `count` contents."""
    found = _MODEL_URL.match(model_url)
    assert found
    root, model, parent = found[1], found[2], found[3] or ""
    content = {name: body[name] for name in HEAD if body.get(name)}
    content |= {"contents": body["contents"][:count]} if count else {}
    fields = {"model": model, "displayName": "langcache", "ttl": f"{seconds}s"}
    made = api("post", f"{root}/{parent}cachedContents", fields | content)
    tokens = made.get("usageMetadata", {}).get("totalTokenCount")
    return CachedContent(made["name"], f"{root}/{made['name']}", tokens, api)


def refuses_content(error: Exception) -> bool:
    """Whether a refusal is of this prompt alone, and not for a lack of access or of quota."""
    return status_of(error) == 400


def is_gone(error: Exception) -> bool:
    """Whether an object has expired. Gemini's API then answers 403, and Vertex 400 or 404."""
    status = status_of(error)
    return status in (403, 404) or (status == 400 and "cache" in str(error).lower())
