from tests.support.training import small_batches  # noqa: F401
