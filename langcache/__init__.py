"""Makes LLM providers' prompt caches pay in LangChain and LangGraph."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcache.budgets import Budget, BudgetExceededError
    from langcache.builder import build_prompt
    from langcache.cache import LangCache
    from langcache.compaction.errors import CompactionError
    from langcache.compaction.settings import Compaction
    from langcache.diagnosis.misses import Cause, Miss
    from langcache.errors import AllRoutesFailedError, EmptyReplyError
    from langcache.fallback.estimates import RouteEstimate
    from langcache.fallback.model import FallbackModel
    from langcache.ledger.alerts import Alert, AlertThresholds
    from langcache.ledger.records import Call
    from langcache.ledger.report import Report
    from langcache.providers.prices import Price

__all__ = [
    "Alert",
    "AlertThresholds",
    "AllRoutesFailedError",
    "Budget",
    "BudgetExceededError",
    "Call",
    "Cause",
    "Compaction",
    "CompactionError",
    "EmptyReplyError",
    "FallbackModel",
    "LangCache",
    "Miss",
    "Price",
    "Report",
    "RouteEstimate",
    "build_prompt",
]

# Imported on first use, so that the command line starts without LangChain.
_HOMES = {
    "Alert": "ledger.alerts",
    "AlertThresholds": "ledger.alerts",
    "AllRoutesFailedError": "errors",
    "Budget": "budgets",
    "BudgetExceededError": "budgets",
    "Call": "ledger.records",
    "Cause": "diagnosis.misses",
    "Compaction": "compaction.settings",
    "CompactionError": "compaction.errors",
    "EmptyReplyError": "errors",
    "FallbackModel": "fallback.model",
    "LangCache": "cache",
    "Miss": "diagnosis.misses",
    "Price": "providers.prices",
    "Report": "ledger.report",
    "RouteEstimate": "fallback.estimates",
    "build_prompt": "builder",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'langcache' has no attribute {name!r}")
        return getattr(import_module(f"langcache.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
