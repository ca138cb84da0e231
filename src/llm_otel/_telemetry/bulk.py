"""Records many histogram samples at once.

The SDK has no public bulk record, and `record()` costs more than all else we do for a chunk. So
counts are added straight to the SDK's aggregations, which keeps Views, temporality and every
reader working. All use of the SDK's private parts is in this module, and only after they have
matched `record()` on a scratch provider.
"""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opentelemetry.context import Context
from opentelemetry.metrics import Histogram
from opentelemetry.trace import INVALID_SPAN, set_span_in_context

from llm_otel._core.guard import logger

# The SDK swaps an empty context for the current one, whose span has nothing to do with a sample.
NO_SPAN = set_span_in_context(INVALID_SPAN, Context())


class Exemplar(NamedTuple):
    """The one sample of a batch that links to its request's span."""

    value: float
    time_ns: int
    context: Context


# Takes the samples in ascending order, their attributes, and which of them is the exemplar.
RecordAll = Callable[[list[float], Mapping[str, Any], Exemplar], None]


def bulk_recorder(histogram: Histogram) -> RecordAll:
    if _can_merge(histogram):
        return _Merger(histogram).record_all
    return functools.partial(_record_each, histogram)


def forget_totals(instrument: Any) -> None:
    """A forked child inherits its parent's totals, and would report them a second time."""
    if _can_merge(instrument):
        for storage in instrument._measurement_consumer._reader_storages.values():
            storage._instrument_view_instrument_matches.pop(instrument, None)


def _can_merge(instrument: object) -> bool:
    from_sdk = type(instrument).__module__.startswith("opentelemetry.sdk.")
    return from_sdk and _merging_matches_record()


def _others(values: list[float], exemplar: Exemplar) -> list[float]:
    position = bisect_left(values, exemplar.value)
    return values[:position] + values[position + 1 :]


def _record_each(
    histogram: Histogram, values: list[float], attributes: Mapping[str, Any], exemplar: Exemplar
) -> None:
    for value in _others(values, exemplar):
        histogram.record(value, attributes, NO_SPAN)
    histogram.record(exemplar.value, attributes, exemplar.context)


class _Merger:
    def __init__(self, histogram: Any) -> None:
        from opentelemetry.sdk.metrics._internal import _view_instrument_match, aggregation
        from opentelemetry.sdk.metrics._internal.measurement import Measurement

        self._histogram = histogram
        self._measurement = Measurement
        self._explicit_buckets = aggregation._ExplicitBucketHistogramAggregation
        self._key = getattr(
            _view_instrument_match, "_hash_attributes", lambda items: frozenset(items.items())
        )
        self._slowest_offered: WeakKeyDictionary[Any, float] = WeakKeyDictionary()

    def record_all(
        self, values: list[float], attributes: Mapping[str, Any], exemplar: Exemplar
    ) -> None:
        histogram = self._histogram
        if hasattr(histogram, "_is_enabled") and not histogram._is_enabled():
            return
        consumer = histogram._measurement_consumer
        value, time_ns, context = exemplar
        lead = self._measurement(value, time_ns, histogram, context, attributes)
        sampled = consumer._sdk_config.exemplar_filter.should_sample(
            value, time_ns, attributes, context
        )
        others = _others(values, exemplar)
        for storage in consumer._reader_storages.values():
            for stream in storage._get_or_init_view_instrument_match(histogram):
                self._record_in(stream, lead, sampled, others)

    def _record_in(self, stream: Any, lead: Any, sampled: bool, others: list[float]) -> None:
        """Record in one stream, which is one View of the histogram for one reader."""
        kept = getattr(stream, "_attribute_keys", stream._view._attribute_keys)
        key = self._key({k: v for k, v in lead.attributes.items() if kept is None or k in kept})

        # A reservoir keeps the latest offer, so only offer what is slower than all since the
        # reader last collected, which is when the sum went back to zero.
        aggregation = stream._attributes_aggregation.get(key)
        slowest = -1.0
        if getattr(aggregation, "_sum", 0):
            slowest = self._slowest_offered.get(aggregation, slowest)
        offer = sampled and lead.value > slowest
        stream.consume_measurement(lead, offer)  # This also makes the series' aggregation.

        with stream._lock:  # Held by a collection, which may throw the aggregation away.
            aggregation = stream._attributes_aggregation.get(key)
            if aggregation is not None:
                self._slowest_offered[aggregation] = lead.value if offer else slowest
                if type(aggregation) is self._explicit_buckets:
                    _add_to_buckets(aggregation, others)
                else:
                    _aggregate_each(aggregation, lead, others)
                return
        # Just collected, or past the SDK's limit on series.
        for value in others:
            sample = self._measurement(
                value, lead.time_unix_nano, lead.instrument, NO_SPAN, lead.attributes
            )
            stream.consume_measurement(sample, False)


def _add_to_buckets(aggregation: Any, values: list[float]) -> None:
    if not values:
        return
    bounds = aggregation._boundaries
    with aggregation._lock:
        if aggregation._value is None:
            aggregation._value = aggregation._get_empty_bucket_counts()
        start = 0
        while start < len(values):
            bucket = bisect_left(bounds, values[start])
            end = bisect_right(values, bounds[bucket]) if bucket < len(bounds) else len(values)
            aggregation._value[bucket] += end - start
            start = end
        aggregation._sum += sum(values)
        if aggregation._record_min_max:
            aggregation._min = min(aggregation._min, values[0])
            aggregation._max = max(aggregation._max, values[-1])


def _aggregate_each(aggregation: Any, lead: Any, values: list[float]) -> None:
    """Any other aggregation does its own sums, but is spared the lookup by attributes."""
    sample = SimpleNamespace(**vars(lead))
    for value in values:
        sample.value = value
        aggregation.aggregate(sample, False)


@functools.cache
def _merging_matches_record() -> bool:
    try:
        matches = _scratch_points(merged=True) == _scratch_points(merged=False)
    except Exception:
        matches = False
    if not matches:
        logger.info(
            "llm_otel: this OpenTelemetry SDK gets its samples one by one, which is slower."
        )
    return matches


def _scratch_points(*, merged: bool) -> list[dict[str, Any]]:
    """What a scratch provider exports for a fixed set of samples, without the timestamps."""
    from opentelemetry.sdk.metrics import MeterProvider, TraceBasedExemplarFilter
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
    from opentelemetry.sdk.resources import Resource

    reader: Any = InMemoryMetricReader()
    exponential = ExponentialBucketHistogramAggregation()
    provider = MeterProvider(
        [reader],
        Resource.get_empty(),
        TraceBasedExemplarFilter(),
        shutdown_on_exit=False,
        views=[
            View(instrument_name="check", attribute_keys={"kept"}),
            View(instrument_name="check", name="check.exponential", aggregation=exponential),
        ],
    )
    histogram = provider.get_meter("check").create_histogram("check")
    attributes = {"kept": "a", "dropped": "b"}
    points = []
    for values in ([0.0, 2.5, 5.0, 5.0, 7.0, 20000.0], [1.0, 6.0, 30000.0]):
        if merged:
            _Merger(histogram).record_all(values, attributes, Exemplar(values[0], 0, NO_SPAN))
        else:
            for value in values:
                histogram.record(value, attributes, NO_SPAN)
        for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics:
            if scope.scope.name == "check":
                points += [vars(p) for metric in scope.metrics for p in metric.data.data_points]
    if not points:
        raise LookupError("the scratch provider exported nothing")
    return [{k: v for k, v in point.items() if "time" not in k} for point in points]
