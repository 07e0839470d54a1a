"""Arranges one request for `append_only`, from what its call site and conversation have shown."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from langcache.appending.clocks import Stamp
from langcache.appending.forms import forms_of, texts_in
from langcache.appending.memory import IN_FRONT, OPENINGS, SENT, TEMPLATES, Sent, SentSpan, Template
from langcache.appending.policy import Past, Reason, Request, block_age, choose_spans
from langcache.appending.spans import Found, SystemText
from langcache.appending.tool_policy import ToolChoice, choose_tools
from langcache.appending.wording import tag_of
from langcache.appending.writer import Tail, Turns, Writer
from langcache.planning.context import CallContext, Route, Settings
from langcache.planning.prompt import Prompt
from langcache.planning.rules import HOUR
from langcache.planning.sites import site_key
from langcache.planning.tables import TEXTS, Key, Snapshot, Update
from langcache.providers.base import Dialect, Json
from langcache.records.keys import ReplyKey
from langcache.records.replies import (
    APPENDED,
    Metadata,
    appended_record,
    replies_of,
    sealed_in,
)

TURNS_BACK = 8
"""Other agents or workers may have taken the turns since this call site's last."""
# The forms that an endpoint may refuse, in the words of the warning.
TOOLS, AFTER_RESULTS, TEXT = "tools in a later turn", "text after tool results", "appended text"


class Appended(NamedTuple):
    """A request with what varies moved to its end."""

    body: Json
    """Without its tail. It is the application's own object if nothing moves."""
    tail: Tail
    kept_head: bool
    moved: str | None
    """For the ledger, such as "system prompt, +search"."""
    reason: Reason | None
    form: str | None
    record: dict[str, Any]
    updates: list[Update]
    """What to remember once it is answered."""
    finish: Callable[[Json], Json]
    """Completes the request, once its markers are in place."""


class Choices(NamedTuple):
    """The decisions for one request."""

    request: Request
    replies: Sequence[Metadata]
    """Of each earlier turn. Empty if turns and replies do not pair up."""
    text: SystemText
    moved: Sequence[Found]
    sent: Sent
    reason: Reason | None
    updates: list[Update]


class Appender:
    """The work of `append_only` on one request."""

    def __init__(
        self,
        dialect: Dialect,
        route: Route,
        body: Json,
        prompt: Prompt,
        context: CallContext,
        key: ReplyKey,
    ) -> None:
        self._route, self._body, self._prompt, self._context = route, body, prompt, context
        self._key, self._forms, items = key, forms_of(dialect), dialect.split(body)
        assert items
        self._items, self._turns = items, Turns(self._forms, prompt, items["messages"])
        origin, refused = context.origin, context.allowed.without
        keyed = partial(xxh3_64_intdigest, seed=key.seed)
        self._agent = keyed(f"{origin.tenant}\0{origin.path}\0{origin.agent}".encode()).to_bytes(8)
        self._site = site_key(prompt, context) + route.key
        self._tools = [keyed(block.own.to_bytes(8)) for block in prompt.tools.blocks]
        is_open = AFTER_RESULTS not in refused and self._forms.takes_more_after_results(body)
        self._turn = self._turns.open(after_results=is_open)

    def keys(self) -> list[Key]:
        """List the records that `choose` may read."""
        earlier: list[Key] = [(SENT, key) for _, key in self._earlier_keys()]
        return [(TEMPLATES, self._site), *(earlier or [(OPENINGS, self._opening_key())])]

    def choose(
        self, messages: Sequence[Any], snapshot: Snapshot, settings: Settings, now: float
    ) -> Choices:
        """Decide what moves. `messages` are LangChain's, for the records in their replies."""
        replies = replies_of(messages)
        replies = replies if len(replies) == self._prompt.turn else []
        ttl = HOUR if settings.keep_alive else self._route.rules.lifetimes(settings.ttl)[0]
        earlier = partial(self._earlier, replies, snapshot, now, ttl)
        request = self._request(next(earlier(), None), replies, snapshot)
        past, text = request.past, SystemText(texts_in(self._items["system"]), self._key.seed)

        def earlier_text() -> SystemText | None:
            held = (snapshot.get(TEXTS, (self._agent, each.sent.fixed)) for each in earlier())
            return next((SystemText(each, text.seed) for each in held if each is not None), None)

        found, moved, reason, teach_spans = choose_spans(text, request, earlier_text)
        if moved and (obstacle := self._why_no_text()):
            moved, reason = [], obstacle
        tools = self._choose_tools(request, reason)
        if past and past.sent.tools.keys() != set(self._tools):
            reason = reason or tools.reason
        spans = tuple(SentSpan(each.span, text.hash_of(each), each in moved) for each in found)
        sent = Sent(
            at=int(now),
            head=text.hash(f"{sorted(self._tools)}{text.whole}"),
            fixed=text.fixed_hash(found),
            spans=spans,
            block_age=self._with_room(block_age(spans, request)) if moved else 0,
            tools=dict.fromkeys(self._tools, IN_FRONT) | tools.ages,
            tools_go_last=tools.go_last,
        )

        def teach(old: Template | None) -> Template:
            taught = tools.teach(teach_spans(old or Template()))
            has_gaps = taught.has_gaps or (past is not None and past.age > 1)
            return replace(taught, has_gaps=has_gaps, loses_records=not request.keeps_stamps)

        updates = [
            SENT.put(self._history_key(len(self._prompt.history.blocks)), sent),
            # Any prompt with the same fixed text will do to learn from, so one is kept of them all.
            TEXTS.put((self._agent, sent.fixed), text.texts, weight=sys.getsizeof(text.whole)),
        ]
        if not self._prompt.turn:
            updates.append(OPENINGS.put(self._opening_key(), True, self._route.rules.ttls[0]))
        elif self._context.kind == "call":
            updates.append(TEMPLATES.change(self._site, teach))
        return Choices(request, replies, text, moved, sent, reason, updates)

    def write(self, choices: Choices) -> Appended:
        """Build the request, and the record that its reply is to carry."""
        sent, past, turn = choices.sent, choices.request.past, self._prompt.turn
        writer, open_turn = Writer(self._forms, self._items, self._turns), self._turn or 0
        stamp = Stamp() if choices.request.keeps_stamps else None
        if choices.moved:
            writer.move(choices.text, choices.moved, self._key.suffix, turn - sent.block_age, stamp)
        readings = None
        if stamp and stamp.readings:
            of = self._key.name(self._agent, "\0".join(stamp.words))
            readings = writer.stamp(stamp, choices.replies, open_turn, of)
        ages = enumerate(sent.tools[tool] for tool in self._tools)
        later = {index: turn - age for index, age in ages if age != IN_FRONT}
        writer.offer(later, go_last=sent.tools_go_last)
        moves = bool(choices.moved or later)
        newly = [f"+{self._prompt.tools.blocks[at].name}" for at in later if later[at] == turn]
        text_form = AFTER_RESULTS if self._turns.has_results(open_turn) else TEXT
        sealer, packed = self._key.sealer, msgspec.msgpack.encode(sent)
        sealed = sealer.seal(packed, self._agent) if sealer else ""
        binds = moves and self._route.rules.binds_thinking
        return Appended(
            body=writer.body(self._body) if moves else self._body,
            tail=writer.tail,
            kept_head=past is not None and past.sent.head == sent.head,
            moved=", ".join(["system prompt"] * bool(choices.moved) + newly) or None,
            reason=choices.reason,
            form=TOOLS if later else text_form if moves else None,
            record=appended_record(sealed, readings, moved=binds),
            updates=choices.updates,
            finish=writer.finish,
        )

    def _earlier(
        self, replies: Sequence[Metadata], snapshot: Snapshot, now: float, ttl: float
    ) -> Iterator[Past]:
        """Replies outrank the store, which may not have seen the latest turn."""
        prompt, route = self._prompt, self._route
        for age, key in self._earlier_keys():
            carried = self._unsealed(replies[-age]) if replies else None
            if sent := carried or snapshot.get(SENT, key):
                rates = route.prices(prompt.tokens, now)
                rates = rates if rates and rates.input else route.rules.usual_rates
                kept = prompt.head_tokens + prompt.history.tokens_before(prompt.history.replies[-1])
                is_cached = kept >= route.rules.min_tokens and now - sent.at <= ttl * age
                discount = 1 - rates.read / rates.input
                yield Past(sent, age, carried is not None, kept * is_cached, discount)

    def _request(
        self, past: Past | None, replies: Sequence[Metadata], snapshot: Snapshot
    ) -> Request:
        prompt, template = self._prompt, snapshot.get(TEMPLATES, self._site) or Template()
        history = prompt.history
        earlier = history.tokens_before(history.reply_end(prompt.turn) + 1)
        # A reply with other metadata may only have come from another worker or agent.
        is_own = past is not None and past.age == 1 and not self._context.simulated
        has_record = any(replies[-1:]) and (APPENDED in replies[-1] or not is_own)
        return Request(
            template,
            past,
            is_bound=self._route.rules.binds_thinking and "thinking" in history.first,
            keeps_stamps=has_record if prompt.turn else not template.loses_records,
            is_repeated=not prompt.turn and bool(snapshot.get(OPENINGS, self._opening_key())),
            turn_tokens=0 if self._turns.has_results(prompt.turn) else history.tokens - earlier,
        )

    def _unsealed(self, metadata: Metadata) -> Sent | None:
        sealer, sealed = self._key.sealer, sealed_in(metadata)
        data = sealer.unseal(sealed, self._agent) if sealer and sealed else None
        return msgspec.msgpack.decode(data, type=Sent) if data else None

    def _earlier_keys(self) -> Iterator[tuple[int, bytes]]:
        for age, reply in enumerate(self._prompt.history.replies[: -TURNS_BACK - 1 : -1], 1):
            if reply:
                yield age, self._history_key(reply)

    def _opening_key(self) -> bytes:
        return self._prompt.digest(self._site + self._prompt.head)

    def _history_key(self, length: int) -> bytes:
        """Keyed, since a short history could be guessed from its hash."""
        thread = str(self._context.origin.thread).encode()
        end = self._prompt.history.blocks[length - 1].digest
        return self._prompt.digest(self._agent + self._route.key + end + thread)

    def _why_no_text(self) -> Reason | None:
        prompt, tag = self._prompt, tag_of(self._key.suffix, 0)
        is_plain = all(block.kind == "text" for block in prompt.system.blocks)
        if not (is_plain and self._forms.takes_text) or self._turn is None:
            return Reason.NO_FORM
        if TEXT in self._context.allowed.without or not self._context.allowed.append:
            return Reason.REFUSED
        return Reason.IMITATED if any(tag in block.text for block in prompt.blocks) else None

    def _why_no_tools(self) -> Reason | None:
        history, allowed = self._prompt.history, self._context.allowed
        if TOOLS in allowed.without or not allowed.append:
            return Reason.REFUSED
        # The application's own changes of tools would be at odds with ours.
        own = history.blocks[history.first["other"] :] if "other" in history.first else ()
        changes = any(b.kind == "other" and '"tool' in b.text and not b.from_model for b in own)
        has_form = self._turn == self._prompt.turn and self._forms.takes_tools(self._body)
        return Reason.NO_FORM if changes or not has_form else None

    def _choose_tools(self, request: Request, text_reason: Reason | None) -> ToolChoice:
        is_another_prompt = text_reason in (Reason.HAND_OFF, Reason.UNKNOWN)
        if reason := text_reason if is_another_prompt else self._why_no_tools():
            return ToolChoice({}, reason=reason)
        turn, items = self._prompt.turn, dict(zip(self._tools, self._items["tools"], strict=True))
        sizes = dict(zip(self._tools, self._prompt.tools.sizes(), strict=True))
        choice = choose_tools(sizes, request, turn)
        fits = len(choice.ages) < len(sizes) and all(
            items[tool].get("type") in self._forms.plain_tools
            and self._turns.end(turn - age) is not None
            for tool, age in choice.ages.items()
        )
        return choice if fits else ToolChoice({}, reason=Reason.NO_FORM, teach=choice.teach)

    def _with_room(self, age: int) -> int:
        """The age of a block that was to stay, or else of the latest turn that can take it."""
        turn = self._prompt.turn
        stays = 0 < age <= turn and self._turns.slot(turn - age) is not None
        return age if stays else turn - (self._turn or 0)
