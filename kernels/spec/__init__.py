"""The types that every other part shares: settings, masks, patterns and limits."""
