"""The loss, the optimisers and the measure of acceptance."""
