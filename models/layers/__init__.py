"""The layers that decoders are built from. Each loads its own shard of the weights."""
