"""Takes one request from its body to its ledger record. Knows no LangChain class and no SDK."""
