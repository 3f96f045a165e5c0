"""How the ranks' hidden states reach the trainer's buffer."""
