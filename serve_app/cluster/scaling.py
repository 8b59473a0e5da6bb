"""How many replicas are wanted. The policies run in Serve's controller, which applies the bounds
and the delays; it must import nothing heavy."""

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

    from serve_app.api.planning.service import IngressState

_REQUESTS_PER_INGRESS = 128
_CORES_PER_INGRESS = 0.6


class BacklogPolicy:
    """Scales engines by requests and by waiting tokens. One request may hold a million tokens, but
    replicas know nothing of work that waits at handles, and a long stream has few."""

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


class IngressLoad:
    """An ingress replica's load, in replicas, by its CPU time and by its requests. A few scoring
    requests can fill a core, and many streams may hardly use it."""

    def __init__(self, state: "IngressState") -> None:
        self._state = state
        self._since = time.monotonic(), time.process_time()
        self._cores = 0.0

    def measure(self) -> float:
        if (seconds := time.monotonic() - self._since[0]) >= 1:
            self._cores = (time.process_time() - self._since[1]) / seconds
            self._since = time.monotonic(), time.process_time()
        return max(self._cores / _CORES_PER_INGRESS, self._state.requests / _REQUESTS_PER_INGRESS)


def ingress_policy(context: "AutoscalingContext") -> tuple[float, dict[str, Any]]:
    return sum((context.aggregated_metrics or {}).get("load", {}).values()), {}
