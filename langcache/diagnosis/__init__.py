"""Names the cause of a cache miss, and what would have prevented it."""
