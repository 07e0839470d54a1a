"""Prices recorded traffic under fixed cache settings, under langcache's planner, and at best."""

from langcache.simulation.totals import Totals, replay
from langcache.simulation.traffic import Conversation, Request, claude_rates

__all__ = ["Conversation", "Request", "Totals", "claude_rates", "replay"]
