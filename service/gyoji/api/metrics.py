"""The server's Prometheus metrics."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5, 30, 300)


class ServerMetrics:
    """The Prometheus collectors of one server, in a separate `registry`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.open_envs = Gauge("gyoji_envs", "Open envs, including batched.", registry=registry)
        self.max_envs = Gauge("gyoji_envs_capacity", "The limit on open envs.", registry=registry)
        self.expired_sessions = Counter(
            "gyoji_expired", "Envs and batches closed by the idle timeout.", registry=registry
        )
        self.simulated_steps = Counter(
            "gyoji_simulated_steps", "Decision steps of served envs.", registry=registry
        )
        self.worker_restarts = Counter(
            "gyoji_worker_restarts", "Workers that failed, crashed or hung.", registry=registry
        )
        requests = Counter(
            "gyoji_requests", "HTTP requests.", ("method", "route", "status"), registry=registry
        )
        latency = Histogram(
            "gyoji_request_duration_seconds",
            "The latency of HTTP requests.",
            ("method", "route"),
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        # A label lookup costs more than the increment, so the labelled series are cached.
        self._get_series = cache(
            lambda method, route, status: (
                requests.labels(method, route, status),
                latency.labels(method, route),
            )
        )

    def record_request(self, method: str, route: str, status: int, duration_s: float) -> None:
        """Count one completed request, and record its latency.

        Args:
            method: The HTTP method, or `WS` for a WebSocket.
            route: The path template. Actual paths would make the number of series unbounded.
            status: The status code of the response.
            duration_s: The time from the request's arrival to the end of its response.
        """
        requests, latency = self._get_series(method, route, status)
        requests.inc()
        latency.observe(duration_s)
