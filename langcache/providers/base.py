"""What a dialect must say about its provider."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from langcache.planning.context import CallContext
from langcache.planning.prompt import Kind, Role
from langcache.planning.rules import TTL_SECONDS, Rules
from langcache.planning.usage import Usage
from langcache.providers.prices import seller_of

Json = dict[str, Any]
Items = dict[Role, list[Any]]

SELF_HOSTED = "self_hosted"
"""The provider, in the ledger, on a host that no price list knows."""
MARKER_KEYS = ("cache_control", "prompt_cache_breakpoint")
FOREIGN = 0
"""In place of a TTL: a marker that this endpoint does not know, to be removed."""
MEDIA_TOKENS = 1500
"""A guess for an image or a file, whose size in bytes says little."""
BETAS = "anthropic_beta"
"""Bedrock's field for Claude's betas. Elsewhere the SDK's patch moves it into the header."""
_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")


@dataclass(frozen=True)
class Endpoint:
    """Where a request goes."""

    api: str
    """The wire format: "messages", "chat", "responses" and so on."""
    url: str
    host: str
    model: str
    profile: Mapping[str, Any]
    """LangChain's profile of the model."""


class Part(Struct, kw_only=True):
    """One block of a tool or a message."""

    index: int
    """Its address within the item, for `Dialect.edit`."""
    kind: Kind
    content: object
    """All that the provider reads of it, without markers. Build it with the functions below where
    they fit, so that a conversation is recognised on another provider."""
    text: str | None = None
    from_model: bool = False
    markable: bool = False
    divisible: bool = False
    marker: int | None = None
    """The TTL of a marker that came with it."""
    name: str | None = None
    arguments: object = None
    """A tool call's arguments, if they may be sent in another order."""
    tokens: int | None = None
    """An estimate, where the length of the content would mislead."""


def text_content(role: str, text: str) -> object:
    """Make a text's `Part.content`."""
    return role, text


def call_content(call_id: object, name: object, arguments: object) -> object:
    """Make a tool call's `Part.content`."""
    return "call", call_id, name, arguments


def result_content(call_id: object, result: object) -> object:
    """Make a tool result's `Part.content`."""
    return "result", call_id, result


class Edit(Struct):
    """What to do to one part."""

    ttl: int | None = None
    """Mark its end."""
    cuts: dict[int, int | None] = {}
    """Divide its text at these offsets, ascending, with a marker where there is a TTL."""
    order: bytes | None = None
    """Send its arguments in this order."""

    def apply(self, part: Json, mark: Callable[[Json, int], Json]) -> list[Json]:
        """Divide and mark a part that has no marker. A text to divide must be under "text"."""
        pieces, start = [], 0
        for end, ttl in self.cuts.items():
            piece = {**part, "text": part["text"][start:end]}
            pieces.append(mark(piece, ttl) if ttl else piece)
            start = end
        rest = {**part, "text": part["text"][start:]} if start else part
        return [*pieces, mark(rest, self.ttl) if self.ttl else rest]


class Controls(Struct, kw_only=True):
    """The decisions that apply to a request as a whole."""

    ttls: list[int]
    """Of the markers that were placed."""
    writes_to_end: bool
    wanted_ttl: int | None
    """The user's fixed choice."""
    cache_key: str | None
    """Stable for the conversation, and for others with its prefix. See `Dialect.keyed`."""
    tenant_key: str | None
    conversation: str
    ask_why: bool
    """Ask the provider to explain misses, against `previous_id`."""
    previous_id: str | None
    refused: frozenset[str]
    """Fields that this endpoint has refused lately."""


class Written(NamedTuple):
    """A request's body, with a plan applied."""

    body: Json
    added: Sequence[str] = ()
    """The cache fields that an error might name, the most specific first."""


class CannotWarmError(Exception):
    """No legal request would warm this prompt's cache. The message says why."""


class Reply(ABC):
    """Gathers what the ledger needs from a response's body, or from each event of its stream."""

    id: str | None = None
    tool: str | None = None
    finished = False
    miss_reason: str | None = None
    thinking = 0
    """How many blocks of signed thinking the reply holds."""
    dropped_thinking = 0
    """How many of the request's the provider dropped, since the prompt before them had changed."""
    only_usage = False
    """The latest event holds nothing but usage."""

    @abstractmethod
    def feed(self, event: Json) -> None:
        """Take in the response's body, or the next event of its stream."""

    @abstractmethod
    def usage(self) -> Usage | None:
        """Give the counts so far, or `None` if the provider has sent none."""


class Dialect(ABC):
    """One provider's way of caching, for one endpoint. Methods copy; they change no argument."""

    name: ClassVar[str]
    """How a user names it, for a gateway."""
    apis: ClassVar[tuple[str, ...]]
    provider: str
    """The name in the ledger."""
    hosts: ClassVar[re.Pattern[str] | None] = None
    """The provider's own."""
    models: ClassVar[re.Pattern[str] | None] = None
    """The names by which its models are known on other hosts."""
    default_for: ClassVar[str | None] = None
    """The one of its `apis` for which it is used on any host, unless an earlier dialect is."""
    warming_output = 0
    """The most tokens that the answer to `warming` can have."""
    passes_markers = False
    """Others' markers may mean something here that we do not know, so they stay."""
    keyed = False
    """Requests need a `Controls.cache_key` to reach the machine that holds their prefix."""
    successor: "Dialect | None" = None
    """Takes over once a reply has named the model behind a deployment or an alias."""
    for_model: "Callable[[str], Dialect] | None" = None
    """Chooses the dialect for another model at this endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.model = endpoint.model
        self.assumed = False
        if not self.at_home(endpoint):
            seller = seller_of(endpoint.url)
            self.assumed = seller is None and self.provider != SELF_HOSTED
            self.provider = seller or self.provider
        self.price_list = self.provider
        """Whose prices apply, with "@" and a region where that matters."""
        self.rules = self.read_rules()

    @classmethod
    def at_home(cls, endpoint: Endpoint) -> bool:
        """Whether an endpoint is on one of the provider's own hosts."""
        return bool(cls.hosts and cls.hosts.search(endpoint.host))

    @classmethod
    def serves(cls, endpoint: Endpoint) -> bool:
        """Whether to use this dialect for an endpoint that speaks one of its `apis`."""
        knows_model = bool(cls.models and cls.models.search(endpoint.model))
        return cls.at_home(endpoint) or knows_model or endpoint.api == cls.default_for

    @classmethod
    def suits(cls, model: str) -> bool:
        """Whether it handles this model, and not another dialect of the same provider."""
        return True

    @abstractmethod
    def read_rules(self) -> Rules:
        """Work out how the cache behaves for this endpoint's model."""

    @abstractmethod
    def split(self, body: Json) -> Items | None:
        """Split a body into tools, system messages and history. `None` if the provider holds it."""

    @abstractmethod
    def parts(self, role: Role, item: Any) -> Iterable[Part]:
        """List the blocks of one of `split`'s items. There is at least one."""

    @abstractmethod
    def settings(self, body: Json, has_media: bool) -> Json:
        """Pick out the settings that must stay the same for the history to be read."""

    @abstractmethod
    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        """Copy an item without the markers that it came with, and with `edits` made, by part."""

    def assemble(self, body: Json, items: Items) -> Json:
        """Copy a body with these items in place of those that `split` gave."""
        return body | {"messages": items["messages"]}

    @abstractmethod
    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        """Assemble the edited items, and add the cache fields of the whole request."""

    @abstractmethod
    def reply(self) -> Reply:
        """Make a reader for one response."""

    @abstractmethod
    def warming(self, body: Json) -> Json:
        """Make the cheapest request that reads and writes as `body` does.

        Raises `CannotWarmError` if there is no legal one.
        """

    def conform(self, body: Json, context: CallContext) -> tuple[Json, str | None]:
        """Supply what this provider refuses a history without. Returns the body and what changed.

        The same history must always give the same body, or its cache would never be read.
        """
        return body, None

    def billed_extra(self, body: Json) -> str | None:
        """Name whatever in a warming request might be billed apart from tokens."""
        return None

    def ping(self, body: Json) -> Json:
        """Make a warming request that we may send unasked, or raise `CannotWarmError`."""
        if extra := self.billed_extra(body):
            # Left out, it would change the prompt, or let it past a check that the user set.
            raise CannotWarmError(f"its {extra} may be billed apart from tokens")
        return self.warming(body)

    def can_keep_alive(self, body: Json) -> bool:
        """Whether any ping could hold this prompt in the cache. If not, never advise keep-alive."""
        if self.rules.best_effort:
            return False
        try:
            self.ping(body)  # a shallow copy, and the only way in which a subclass says no
        except CannotWarmError:
            return False
        return True

    def uncached_tokens(self, body: Json) -> int:
        """Estimate the input that follows all of `split`'s items, and is never cached."""
        return 0

    def request_ttl(self, body: Json) -> int | None:
        """Read the TTL that the caller chose for the request as a whole."""
        return None

    def thinks(self, body: Json) -> bool:
        """Whether the reply may hold signed thinking."""
        return False

    def sets_thinking(self, body: Json) -> bool:
        """Whether the caller has said how the model is to think."""
        return False

    def with_drop_option(self, body: Json) -> Json | None:
        """Ask the provider to drop thinking whose prompt has changed. `None` if it cannot."""
        return None

    def stands_for(self, model: str) -> bool:
        """Whether the name in a request may be a deployment of `model`, or an alias for it."""
        return False

    def answered_by(self, model: str | None) -> str | None:
        """Take in the model that a reply names. Returns it if the request's name hid it."""
        if not model or model == self.model:
            return None
        model = _DATE.sub("", model)
        if model == _DATE.sub("", self.model) or not self.stands_for(model):
            return None
        self.successor = self.for_model(model) if self.for_model else None
        return model

    def takes_marks(self, refused: frozenset[str]) -> bool:
        """Whether the model takes markers, and the endpoint has not refused them lately."""
        return self.rules.max_marks > 0 and refused.isdisjoint(MARKER_KEYS)

    def with_profile(self, rules: Rules) -> Rules:
        """Correct `rules` by what LangChain's profile says of the model."""
        cache = self.endpoint.profile.get("cache") or {}
        facts = cache.get("explicit" if rules.max_marks else "implicit")
        if not isinstance(facts, Mapping):
            return rules
        rules = replace(rules, min_tokens=facts.get("min_tokens", rules.min_tokens))
        if not rules.max_marks:
            return rules
        listed = {TTL_SECONDS.get(name) for name in facts.get("ttl", ())}
        return replace(
            rules,
            ttls=tuple(ttl for ttl in rules.ttls if ttl in listed) or rules.ttls,
            max_marks=facts.get("max_breakpoints", rules.max_marks),
        )


def without(mapping: Mapping[str, Any], *keys: str) -> Json:
    """Copy a mapping, leaving out these keys."""
    copy = dict(mapping)
    for key in keys:
        copy.pop(key, None)
    return copy


def with_betas(fields: Json, *betas: str) -> Json:
    """Add Claude's betas to those that a request has."""
    return fields | {BETAS: list(dict.fromkeys([*(fields.get(BETAS) or ()), *betas]))}


def unmarked(part: Json) -> Json:
    """Leave out a part's own markers. It is copied only if it has one."""
    if MARKER_KEYS[0] in part or MARKER_KEYS[1] in part:
        return without(part, *MARKER_KEYS)
    return part


def marker_ttl(part: Json, key: str, default: int) -> int | None:
    """Read the TTL of the marker under `key`. `FOREIGN` for any other marker, `None` for none."""
    if (marker := part.get(key)) and isinstance(marker, Mapping):
        return TTL_SECONDS.get(marker.get("ttl", ""), default)
    return FOREIGN if MARKER_KEYS[0] in part or MARKER_KEYS[1] in part else None
