"""Cache rules: what a request reads and writes, whatever its wire format."""
