"""Which of the SDK's exceptions are timeouts."""

# By name, since mid-stream an older SDK lets those of httpx, httpx2 or aiohttp through.
_TIMEOUTS = frozenset({"APITimeoutError", "TimeoutException", "TimeoutError"})


def is_timeout(error: BaseException) -> bool:
    if getattr(error, "status_code", None) in (408, 504):
        return True
    return any(base.__name__ in _TIMEOUTS for base in type(error).__mro__)
