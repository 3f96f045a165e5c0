"""Block drafters: DFlash, DFlash 2 and DSpark."""
