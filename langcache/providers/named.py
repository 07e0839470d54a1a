"""The dialect for a model that is only named, as on a command line or in a log."""

from collections.abc import Iterator

from genai_prices.data_snapshot import get_snapshot

from langcache.providers import DIALECTS
from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Dialect, Endpoint
from langcache.providers.chat import Chat
from langcache.providers.prices import SELLERS

MAKERS = ("anthropic", "openai", "google_genai", "deepseek", "qwen")
"""Where a model that is named without a provider is looked for."""
NAMES = sorted({dialect.name for dialect in DIALECTS})


def dialects_named(name: str) -> Iterator[Dialect]:
    """Give the dialects that "provider:model" or "model" may mean. Use the first with a price."""
    provider, colon, model = name.partition(":")
    # The names of Bedrock's models and of fine-tuned ones hold colons of their own.
    if colon and "." not in provider and provider != "ft":
        yield from _offered(provider, model)
    else:
        for maker in MAKERS:
            yield from _offered(maker, name)


def unpriced(name: str) -> str:
    """Word the error for a model that has no price."""
    return (
        f"No price is known for {name!r}. Give a model, or provider:model with one of "
        f"{', '.join(NAMES)}, or with another host that genai-prices lists, such as groq."
    )


def _offered(provider: str, model: str) -> Iterator[Dialect]:
    by_api: dict[str, Dialect] = {}
    for dialect in DIALECTS:
        only_for_claude = issubclass(dialect, Anthropic) and "claude" not in model
        if dialect.name == provider and dialect.suits(model) and not only_for_claude:
            api = dialect.apis[0]
            by_api.setdefault(api, dialect(Endpoint(api, "", "", model, {})))
    if by_api:  # a provider's APIs may differ in the lifetimes that they offer
        yield max(by_api.values(), key=lambda dialect: len(dialect.rules.ttls))
    elif provider in {each.id for each in get_snapshot().providers} - {*NAMES, *SELLERS.values()}:
        host = Chat(Endpoint("chat", "", "", model, {}))
        host.provider = host.price_list = provider
        yield host
