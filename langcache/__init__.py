"""Makes LLM providers' prompt caches pay in LangChain and LangGraph."""
