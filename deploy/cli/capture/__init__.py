"""`outrider capture MODEL PROMPTS`: saves hidden states for a file of prompts, with no server."""
