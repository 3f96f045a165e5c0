"""What users ask for, and what the engine makes of it."""
