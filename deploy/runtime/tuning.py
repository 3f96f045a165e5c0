"""The settings of a model deployment that Serve can change while it runs."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from ray.serve.config import AutoscalingConfig

from ...engine.config.options import Options
from ...engine.config.speculation import MAX_SPECULATIVE_TOKENS
from ...engine.config.validation.schema import OptionSchema
from ...models.errors import StartupError
from ..autoscaling import POLICY


class Tuning(OptionSchema):
    """A deployment's `user_config`, which changes while it serves."""

    num_speculative_tokens: NonNegativeInt | None = None
    target_queued_tokens: PositiveInt = 16384


def parse_tuning(user_config: Any, options: Options, depth: int = MAX_SPECULATIVE_TOKENS) -> Tuning:
    """`depth` is the engine's, for options that leave it to the drafter."""
    tuning = Tuning.parse({} if user_config is None else user_config, "user_config")
    limit = (options.speculative_config.num_speculative_tokens or depth) if options.speculative_config else 0
    if (tuning.num_speculative_tokens or 0) > limit:
        raise StartupError(
            f"user_config num_speculative_tokens: the engine was built for at most {limit}. "
            "Lower it, or raise the one in speculative_config."
        )
    return tuning


def check_autoscaling(config: AutoscalingConfig | None) -> None:
    if config and config.policy.is_default_policy_function():
        raise StartupError(
            "autoscaling_config: Serve's default policy counts HTTP requests, which only Ingress gets. "
            f"Set policy.policy_function to {POLICY!r}."
        )
    if config and config.min_replicas < 1:
        raise StartupError(
            "autoscaling_config.min_replicas: no request could wake a model from 0. Set it to 1 or more."
        )
