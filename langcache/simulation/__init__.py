"""What traffic would have cost under other settings: live forecasts, and the replay of logs."""
