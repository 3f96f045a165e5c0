"""The sampling kernels' limits and sentinel values. It does not import torch, so any role can use it."""

MAX_BIASES = 1024
MAX_BAD_SEQUENCES = 256
MAX_BAD_WORD_TOKENS = 32
MAX_LOGPROB_IDS = 256

# A row's bitmask index when it has no grammar.
NO_MASK = -1
# A row's bitmask index when its mask came too late. The row yields no token.
WITHHELD = -2
# Sampled for a row that has NaN or +inf, or only -inf.
FAILED = -2
# As a row's token or start position: read it from the request's progress on the device.
ON_DEVICE = -1
