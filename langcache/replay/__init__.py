"""Prices recorded traffic under fixed cache settings, under langcache's planner, and at best."""

from langcache.replay.totals import Totals, replay
from langcache.replay.traffic import Conversation, Request, claude_rates

__all__ = ["Conversation", "Request", "Totals", "claude_rates", "replay"]
