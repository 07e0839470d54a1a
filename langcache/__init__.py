"""Makes LLM providers' prompt caches pay in LangChain and LangGraph."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcache.budgets import Budget as Budget
    from langcache.budgets import BudgetExceededError as BudgetExceededError
    from langcache.builder import build_prompt as build_prompt
    from langcache.cache import LangCache as LangCache
    from langcache.compaction.errors import CompactionError as CompactionError
    from langcache.compaction.settings import Compaction as Compaction
    from langcache.diagnosis.misses import Cause as Cause
    from langcache.diagnosis.misses import Miss as Miss
    from langcache.errors import AllRoutesFailedError as AllRoutesFailedError
    from langcache.errors import EmptyReplyError as EmptyReplyError
    from langcache.fallback.estimates import RouteEstimate as RouteEstimate
    from langcache.fallback.model import FallbackModel as FallbackModel
    from langcache.ledger.alerts import Alert as Alert
    from langcache.ledger.alerts import AlertThresholds as AlertThresholds
    from langcache.ledger.records import Call as Call
    from langcache.ledger.report import Report as Report
    from langcache.providers.prices import Price as Price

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
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'langcache' has no attribute {name!r}")
        return getattr(import_module(f"langcache.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
