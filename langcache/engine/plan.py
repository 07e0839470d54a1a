"""One request's plan: what to send, and what that is expected to cost."""

from typing import TYPE_CHECKING

from langcache.engine.decision import Decision
from langcache.engine.requests import Intent, Quote
from langcache.engine.survey import Survey
from langcache.engine.writer import write
from langcache.ledger.records import Call
from langcache.providers.base import Controls, Written
from langcache.state.records import Conversation

if TYPE_CHECKING:
    from langcache.engine.engine import Engine


def quote(engine: "Engine", survey: Survey) -> Quote:
    dialect, route = survey.route.dialect, survey.route
    priced = engine.prices.rates(dialect.price_list, dialect.model, survey.tokens, survey.now)
    entry = survey.seen[survey.warm] if survey.warm else None
    return Quote(
        dialect.provider,
        dialect.model,
        survey.tokens,
        survey.warm_tokens,
        entry.expires if entry else None,
        entry.ttl if entry else route.rules.lifetimes(engine.settings.ttl)[0],
        priced or route.rules.usual_rates,
        priced is not None,
        dialect.price_list,
    )


class Plan:
    conversation: Conversation
    """Once the request has been answered."""

    def __init__(self, engine: "Engine", survey: Survey, intent: Intent, quote: Quote) -> None:
        """Take the store's lock first."""
        self._engine, self.survey, self.intent, self.quote = engine, survey, intent, quote
        self.decision = Decision(engine, survey, intent, survey.route.planning_rates(quote.rates))
        self.marks = self.decision.marks
        self.read_tokens = survey.warm_tokens
        survey.shape.commit()
        if survey.arrival:
            survey.arrival.commit()
        if engine.keep_alive and survey.previous:
            engine.keep_alive.stop(self.decision.id)
        for name, (_, section, _) in zip(survey.digests, survey.prompt.sections(), strict=True):
            engine.reader.keep(name, section, survey.now)

    def write(self, refused: frozenset[str]) -> Written:
        survey, decision, previous = self.survey, self.decision, self.survey.previous
        if "ttl" in refused:
            self.marks = dict.fromkeys(self.marks, survey.route.rules.ttls[0])
        marks = self.marks if survey.route.dialect.takes_marks(refused) else {}
        controls = Controls(
            ttls=list(marks.values()),
            writes_to_end=survey.end in marks,
            wanted_ttl=self._engine.settings.ttl,
            cache_key=decision.lane and f"{decision.lane[0].hex()}-{decision.lane[1]}",
            tenant_key=survey.reading.root.hex() if survey.reading.origin.tenant else None,
            conversation=decision.id.hex(),
            ask_why=previous is not None and previous.ask_why,
            previous_id=previous.response_id if previous else None,
            refused=refused,
            in_fallback=self.intent.in_fallback,
        )
        return write(survey, marks, controls)

    def describe(self, call: Call) -> None:
        """Fill in what is known before sending."""
        survey, decision, quote = self.survey, self.decision, self.quote
        call.site, call.conversation = survey.site_key[:8].hex(), decision.id.hex()
        call.turn, call.shared_tokens = survey.prompt.turn, decision.shared_tokens
        call.repinned = survey.compacted and decision.is_turn
        end = max(self.marks) if self.marks else None
        call.ttl_s = end and self.marks[end]
        if not self._engine.optimizes:
            return
        call.reason = call.reason or decision.lifetime.reason
        if quote.priced:
            cached = end and survey.tokens >= survey.route.rules.min_tokens
            written = max(0, survey.tokens_at(end) - self.read_tokens) if end and cached else 0
            call.expected_input_cost_usd = quote.rates.prompt_cost(
                survey.tokens, self.read_tokens, written, call.ttl_s
            )
