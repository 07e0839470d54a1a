"""Pure decisions: no LangChain, SDK, clock or I/O."""
