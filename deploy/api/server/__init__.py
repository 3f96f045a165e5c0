"""What every route shares: connections, API keys, limits and request bodies."""
