"""Model architectures and the weight loader. Private."""
