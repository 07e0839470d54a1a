"""Which simulated API a URL belongs to."""

from urllib.parse import urlsplit

from langcache.testing.endpoint import Endpoint
from langcache.testing.wire.chat import Chat
from langcache.testing.wire.messages import Messages
from langcache.testing.wire.responses import Responses


def route(url: str, model: str) -> type[Endpoint] | None:
    path = urlsplit(url).path
    if path.endswith(("/messages", "/messages/count_tokens")):
        return Messages
    if path.endswith("/chat/completions"):
        return Chat
    return Responses if path.endswith("/responses") else None
