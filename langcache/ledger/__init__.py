"""What every call cost: records, prices, totals and the places they go."""
