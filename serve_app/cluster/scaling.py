"""How many engine replicas are wanted. This runs in Serve's controller, which applies the bounds
and the delays; it must import nothing heavy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext


class BacklogPolicy:
    """One request may hold a million tokens, so requests alone do not tell the load. Nor do
    tokens: replicas know nothing of work that waits at handles, and a long stream has few."""

    def __init__(self, target_backlog_tokens: int) -> None:
        self._target_tokens = target_backlog_tokens

    def __call__(self, context: "AutoscalingContext") -> tuple[float, dict[str, Any]]:
        if context.current_num_replicas == 0:  # replicas that are starting report nothing yet
            return context.target_num_replicas, {}
        reported = context.aggregated_metrics or {}
        config: Any = context.config
        for_requests = context.total_num_requests / config.target_ongoing_requests
        for_tokens = sum(reported.get("backlog_tokens", {}).values()) / self._target_tokens
        in_use = any(reported.get("was_used", {}).values())
        return max(for_requests, for_tokens, float(in_use)), {}
