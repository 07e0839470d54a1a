"""The only code that touches LangChain's and the SDKs' private methods."""
