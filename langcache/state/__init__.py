"""What is warm, learned and healthy: in memory, or in Redis."""
