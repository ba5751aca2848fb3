"""OpenTelemetry spans and metrics. Imported only once the application has imported OpenTelemetry."""

from asyncio import CancelledError
from time import monotonic

from opentelemetry import metrics, trace

from .errors import LockTimeout

_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]


class Telemetry:
    """Lock names go on spans only: as metric attributes they would make a series for every name."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self.tracer = trace.get_tracer("aiolocks")
        meter = metrics.get_meter("aiolocks")
        self.wait_time = meter.create_histogram(
            "aiolocks.wait.duration", "s", "Time spent waiting for a lock", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self.timeouts = meter.create_counter("aiolocks.timeouts", "{wait}", "Waits that ended in LockTimeout")
        self._hold_time = meter.create_histogram(
            "aiolocks.hold.duration",
            "s",
            "Time for which a lock was held",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self._losses = meter.create_counter("aiolocks.losses", "{hold}", "Holds that were lost")

    @classmethod
    def if_configured(cls, backend: str) -> "Telemetry | None":
        """None while both global providers are the API's own placeholders, which record nothing."""
        providers = trace.get_tracer_provider(), metrics.get_meter_provider()
        idle = all(
            type(each).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics")) for each in providers
        )
        return None if idle else cls(backend)

    def attributes(self, kind: str) -> dict[str, str]:
        return {"aiolocks.backend": self._backend, "aiolocks.kind": kind}

    def waiting(self, name: str, kind: str) -> "Wait":
        return Wait(self, name, kind)

    def held(self, kind: str, seconds: float) -> None:
        self._hold_time.record(seconds, self.attributes(kind))

    def lost(self, kind: str) -> None:
        self._losses.add(1, self.attributes(kind))


class Wait:
    def __init__(self, telemetry: Telemetry, name: str, kind: str) -> None:
        self._telemetry = telemetry
        self._attributes = telemetry.attributes(kind)
        self._span = telemetry.tracer.start_span(
            "aiolocks.wait", attributes={**self._attributes, "aiolocks.name": name}
        )
        self._began = monotonic()

    def end(self, outcome: str | BaseException) -> None:
        if isinstance(outcome, CancelledError):
            outcome = "cancelled"
        elif isinstance(outcome, BaseException):
            self._span.set_status(trace.StatusCode.ERROR, str(outcome))
            outcome = "timeout" if isinstance(outcome, LockTimeout) else "error"
        if outcome == "timeout":
            self._telemetry.timeouts.add(1, self._attributes)
        self._telemetry.wait_time.record(monotonic() - self._began, {**self._attributes, "aiolocks.outcome": outcome})
        self._span.set_attribute("aiolocks.outcome", outcome)
        self._span.end()
