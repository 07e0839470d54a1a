"""What is warm, learned and healthy: in memory, or shared through a file or Redis."""
