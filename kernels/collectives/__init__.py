"""What ranks send each other, and collectives over symmetric memory."""
