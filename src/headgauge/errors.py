"""Defines the errors that headgauge raises on purpose, and helps to word their messages."""

from collections.abc import Iterable

from headgauge.spelling import option

# What a model's code raises on input, or on a stand-in for its layers, that it cannot take.
MODEL_CODE_ERRORS = (
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    AssertionError,
)
# Only CUDA's allocator has a class of error for a lack of memory. All others say so in words.
_OUT_OF_MEMORY = (
    "out of memory",  # MPS, XPU, XLA, and CUDA outside its allocator
    "allocate memory",  # The CPU, a file that is mapped, and onnxruntime
    "not enough memory",  # The CPU on Windows
    "bad_alloc",  # C++
    "_status_alloc_failed",  # cuBLAS and cuDNN
    "invalid buffer size",  # MPS, for a single tensor that is too large
)


class HeadgaugeError(Exception):
    """The input cannot be used. The message names the cause and the next step."""


class Unsupported(HeadgaugeError):
    """The model or data lacks what one analysis needs. An audit skips it and records why."""


class CheckFailed(HeadgaugeError):
    """One of headgauge's own checks failed, so the numbers would not be trustworthy."""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, fit to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ")[:300] if lines else type(error).__name__


def short_list(items: Iterable[object], limit: int = 6) -> str:
    """Joins the first `limit` items with commas, and says how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuses a `value` that is not among the `choices`. The message calls it `what`."""
    allowed = list(choices)
    if value not in allowed:
        raise HeadgaugeError(f"Unknown {what} {value!r}; choose from {', '.join(allowed)}.")


def check_positive(**options: float | None) -> None:
    """Refuses each option that is set to anything but a finite number above zero."""
    for name, value in options.items():
        if value is not None and not 0 < value < float("inf"):
            raise HeadgaugeError(f"{option(name)} must be above zero, not {value}.")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error`, or an error that it wraps, says that a device ran out of memory."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, HeadgaugeError):  # It has been explained already.
        return False
    if any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raises `error` again if memory ran out, which says nothing of the model or the input.

    Call it first in any handler that would draw a conclusion from another library's error.
    """
    if is_out_of_memory(error):
        raise error
