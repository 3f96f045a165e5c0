"""The persistent batch on the device, and each pass's input tables."""
