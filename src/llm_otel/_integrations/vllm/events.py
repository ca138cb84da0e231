"""The values of vLLM's `EngineCoreEventType`, which are part of its wire format."""

from enum import IntEnum


class Event(IntEnum):
    QUEUED = 1
    SCHEDULED = 2
    PREEMPTED = 3
