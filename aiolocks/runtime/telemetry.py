"""OpenTelemetry spans and metrics. Imported only once the application has imported OpenTelemetry."""

import time
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from opentelemetry import metrics, trace

from .. import clock
from ..errors import LockTimeout
from ..observers import aside

_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]


class Telemetry:
    """Lock names go on spans only: as metric attributes they would make a series for every name."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._tracer = trace.get_tracer("aiolocks")
        meter = metrics.get_meter("aiolocks")
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_BUCKETS)
        self._wait_time = histogram("aiolocks.wait.duration", "s", "Time spent waiting for a lock")
        self._hold_time = histogram("aiolocks.hold.duration", "s", "Time for which a lock was held")
        self._timeouts = meter.create_counter("aiolocks.timeouts", "{wait}", "Waits that ended in LockTimeout")
        self._losses = meter.create_counter("aiolocks.losses", "{hold}", "Holds that were lost")

    @classmethod
    def if_configured(cls, backend: str) -> Telemetry | None:
        """None while both global providers are the API's own placeholders, which record nothing."""
        providers = trace.get_tracer_provider(), metrics.get_meter_provider()
        idle = all(
            type(each).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics")) for each in providers
        )
        return None if idle else cls(backend)

    def _attributes(self, kind: str) -> dict[str, str]:
        return {"aiolocks.backend": self._backend, "aiolocks.kind": kind}

    def waiting(self, name: str, kind: str) -> Callable[[str | BaseException], None]:
        attributes, began = self._attributes(kind), clock.now()
        span = self._tracer.start_span("aiolocks.wait", attributes={**attributes, "aiolocks.name": name})

        def end(outcome: str | BaseException) -> None:
            with suppress(Exception):
                if isinstance(outcome, CancelledError):
                    outcome = "cancelled"
                elif isinstance(outcome, BaseException):
                    span.set_status(trace.StatusCode.ERROR, str(outcome))
                    outcome = "timeout" if isinstance(outcome, LockTimeout) else "error"
                if outcome == "timeout":
                    self._timeouts.add(1, attributes)
                self._wait_time.record(clock.now() - began, {**attributes, "aiolocks.outcome": outcome})
                span.set_attribute("aiolocks.outcome", outcome)
                span.end() if _only_batches(span) else aside.run(span.end, time.time_ns())

        return end

    def held(self, kind: str, seconds: float) -> None:
        self._hold_time.record(seconds, self._attributes(kind))

    def lost(self, kind: str) -> None:
        self._losses.add(1, self._attributes(kind))


def _only_batches(span: Any) -> bool:
    """Whether its end is known to reach no exporter in this thread. The SDK has no public way to ask."""
    processors = getattr(getattr(span, "_span_processor", None), "_span_processors", [None])
    return not span.is_recording() or all(type(each).__name__ == "BatchSpanProcessor" for each in processors)
