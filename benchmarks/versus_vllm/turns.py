"""One server's turn at one load, and its figures."""

from typing import Any

import numpy as np

from outrider.deploy.cli.bench.clients import Endpoint, Reply, RequestFailed, ask_all
from outrider.deploy.cli.bench.server import get, sum_metrics

from .cells import Load


def ask(endpoint: Endpoint, load: Load) -> list[Reply]:
    replies = ask_all(endpoint, load.bodies, load.clients)
    for body, reply in zip(load.bodies, replies, strict=True):
        if len(reply.token_ids) != body["max_tokens"]:
            raise RequestFailed(f"it gave {len(reply.token_ids)} tokens instead of {body['max_tokens']}")
    return replies


def figures(replies: list[Reply], risen: dict[str, float]) -> dict[str, Any]:
    """`risen` holds each metric's increase."""
    token_ids = [token_id for reply in replies for token_id in reply.token_ids]
    total_s = max(reply.last_s for reply in replies) - min(reply.sent_s for reply in replies)
    ttfts_ms = [1000 * (reply.first_s - reply.sent_s) for reply in replies]
    gaps_ms = [1000 * gap_s for reply in replies for gap_s in reply.gaps_s]
    drafts, accepted = (risen.get(f"vllm:spec_decode_num_{name}_total", 0) for name in ("drafts", "accepted_tokens"))
    return {
        "tokens": len(token_ids),
        # Few of them point to NaNs or to loops, and either would send all tokens to the same experts.
        "distinct_tokens": len(set(token_ids)),
        "total_s": total_s,
        "tokens_per_s": len(token_ids) / total_s,
        "ttft_ms": float(np.median(ttfts_ms)),
        "ttft_p99_ms": float(np.percentile(ttfts_ms, 99)),
        "itl_p99_ms": float(np.percentile(gaps_ms, 99)) if gaps_ms else None,
        "acceptance_length": 1 + accepted / drafts if drafts else None,
        "cached_tokens": risen.get("vllm:prefix_cache_hits_total", 0),
        "preemptions": risen.get("vllm:num_preemptions_total", 0),
    }


def take_turn(endpoint: Endpoint, load: Load) -> dict[str, Any]:
    before = sum_metrics(get(f"{endpoint.url}/metrics"))
    replies = ask(endpoint, load)
    after = sum_metrics(get(f"{endpoint.url}/metrics"))
    return figures(replies, {name: value - before.get(name, 0) for name, value in after.items()})
