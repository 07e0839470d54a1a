"""Token counts, in one shape for every provider."""

from msgspec import Struct


class Usage(Struct):
    """What a provider says that a request used. `None` means that it does not say."""

    input: int
    """All of the prompt: plain, read and written."""
    output: int = 0
    read: int | None = None
    written: int | None = None
    written_by_ttl: dict[int, int] = {}
    """The part of `written` whose lifetime the provider states."""
    extras: dict[str, int] = {}
    """Counts with a price of their own, under genai-prices' names, such as `web_searches`."""
    tier: dict[str, str] = {}
    """What selects another price list, such as `service_tier`."""
    surcharge: float = 1.0
    charged_usd: float | None = None
    """A gateway's own charge, which outranks list prices."""
    several_passes: bool = False
    """The provider ran the model more than once, so `input` is not the prompt's size."""
    delegated: "dict[str, Usage]" = {}
    """What other models used on this request's behalf, by model."""
    model: str | None = None
    """The model that answered, where the request named only a deployment or an alias."""

    def scaled(self, scale: float) -> "Usage":
        """Turn estimated counts of input into a provider's own."""
        by_ttl = {ttl: round(count * scale) for ttl, count in self.written_by_ttl.items()}
        read = round((self.read or 0) * scale)
        return Usage(round(self.input * scale), 0, read, sum(by_ttl.values()), by_ttl)

    def billable(self) -> tuple[int, int]:
        """Read and written tokens, cut to fit the prompt: some gateways report more."""
        read = max(0, min(self.read or 0, self.input))
        return read, max(0, min(self.written or 0, self.input - read))
