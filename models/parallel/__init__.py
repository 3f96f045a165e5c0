"""TP and EP: shards and collectives."""
