"""Call logs, added up and shown: as text, as JSON and as a page."""
