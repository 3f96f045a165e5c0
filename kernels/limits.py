"""The sampling kernels' sizes and codes, for the roles that have no device. Free of torch."""

MAX_BIASES = 1024
MAX_BAD_SEQUENCES = 256
MAX_BAD_WORD_TOKENS = 32
MAX_LOGPROB_IDS = 256

# In place of a row's line among the grammar masks.
NO_MASK = -1
# Likewise, for a row whose mask did not come in time. It yields no token.
WITHHELD = -2
# Drawn for a row that holds NaN or +inf, or nothing above -inf.
FAILED = -2
# In place of a row's token or start: take it from the request's progress.
ON_DEVICE = -1
