"""`outrider train`: the loop of `online_training`, on a file of prompts."""
