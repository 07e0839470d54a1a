"""Gathers the ledger's records into conversations that can be replayed."""

from operator import attrgetter

from langcache.ledger.records import Call
from langcache.replay.traffic import Recorded, Request


class LoggedTraffic:
    """The application's own calls that succeeded. Each model has a cache of its own."""

    def __init__(self) -> None:
        self.stock_usd = 0.0
        """The records' own estimate for those calls."""
        self.unexplained_tokens = 0
        """Those read that were neither a head nor a conversation's previous prompt."""
        self._conversations: dict[tuple[object, str, str], Recorded] = {}
        self._head_tokens: dict[str, int] = {}
        """The first estimate of each head's size, which all its calls then share."""

    def add(self, call: Call, weight: float = 1.0) -> None:
        """Add a record to its conversation, unless it is of no use to a replay."""
        if call.kind != "call" or call.error is not None or call.input_tokens is None:
            return
        known, turn = self._conversations, call.turn or 0
        key = call.conversation or len(known), call.provider, call.model
        if key not in known:
            known[key] = Recorded(
                [], call.model, call.provider, call.site or "", turn, True, weight
            )
        recorded = known[key]
        recorded.first_turn = min(recorded.first_turn, turn)
        tokens, shared, head = call.input_tokens, call.shared_tokens or 0, 0
        if call.head:
            head = min(tokens, self._head_tokens.setdefault(call.head, call.head_tokens or 0))
        self.stock_usd += call.stock_input_cost_usd or 0.0
        self.unexplained_tokens += max(0, (call.read_tokens or 0) - max(shared, head))
        pingable = bool(call.pingable)
        recorded.requests.append(
            Request(call.at, tokens, shared, call.tool, call.duration_s, call.head, head, pingable)
        )

    def conversations(self) -> list[Recorded]:
        """List the conversations so far."""
        for recorded in self._conversations.values():
            recorded.requests.sort(key=attrgetter("at"))  # records are in order of reply
        return list(self._conversations.values())
