"""GEMMs whose weights stay packed in memory, and become 16-bit values in registers."""
