"""All that langcache adds to a reply, and the key that guards it."""
