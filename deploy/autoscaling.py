"""Scales a model's replicas. They carry no HTTP request, so Serve's own policy would never add one."""

from typing import Any

from ray.serve.config import AutoscalingContext

POLICY = f"{__name__}:by_queued_tokens"
# A replica is removed only if the others would then be at most this full.
_MAX_UTILISATION = 0.7


def by_queued_tokens(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Each replica reports `queue`, its queued tokens over `target_queued_tokens`, and its `utilisation`."""
    reported, running = context.aggregated_metrics or {}, context.current_num_replicas
    queues = reported.get("queue", {})
    # A replica that is new or being rebuilt reports nothing, which must not pass for a lack of work.
    least = context.target_num_replicas if len(queues) < max(running, 1) else 0
    occupied = min(running, sum(reported.get("utilisation", {}).values()) / _MAX_UTILISATION)
    return max(sum(queues.values()), occupied, least), {}
