"""Provider fallback that knows what a cold miss costs."""
