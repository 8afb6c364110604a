"""Streams and events. On a synchronous device, such as the CPU, they work and have no effect."""

from __future__ import annotations

from typing import Self

from keyrail import _core
from keyrail._modes.mode_stack import Changes
from keyrail.typing import DeviceLike


class Stream(_core.Setting):
    """A queue of work on one device. `with stream:` makes it the current one on this thread."""

    def __init__(self, device: DeviceLike | None = None) -> None:
        self.device = _core.resolve_device(device)
        self._handle = _core.new_stream(self.device)

    def _keyrail_changes(self) -> tuple[Self, Changes]:
        return self, ((_core.set_stream, self._handle),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._handle == other._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"<Stream on {self.device}>"

    def record_event(self, event: Event | None = None) -> Event:
        """Marks the end of the work queued so far, with `event` or with a new one."""
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Makes later work on this stream wait for the event."""
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        """Makes later work on this stream wait for the work queued on `stream` so far."""
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        """Whether the work queued so far is done."""
        return self.record_event().query()

    def synchronize(self) -> None:
        """Waits until the work queued so far is done."""
        self.record_event().synchronize()


def current_stream(device: DeviceLike | None = None) -> Stream:
    """The stream on which this thread queues work for the device."""
    stream = Stream.__new__(Stream)
    stream.device = _core.resolve_device(device)
    stream._handle = _core.current_stream(stream.device)
    return stream


class Event:
    """A point in a stream. Until it is recorded, it counts as done.

    With `enable_timing` it also notes when the stream reaches it, for `elapsed_time`.
    """

    def __init__(self, *, enable_timing: bool = False) -> None:
        self.enable_timing = enable_timing
        self.device: _core.Device | None = None
        self._handle: _core.Object | None = None

    def record(self, stream: Stream | None = None) -> None:
        """Marks the end of the work queued so far on `stream`, or on the current stream."""
        stream = stream or current_stream(self.device)
        self._handle = _core.record_event(stream._handle, self.enable_timing)
        self.device = stream.device

    def wait(self, stream: Stream | None = None) -> None:
        """Makes later work on `stream`, or on the current stream, wait for the event."""
        if self._handle is not None:
            _core.wait_event((stream or current_stream(self.device))._handle, self._handle)

    def query(self) -> bool:
        """Whether the work before the event is done."""
        return self._handle is None or _core.event_done(self._handle)

    def synchronize(self) -> None:
        """Waits until the work before the event is done."""
        if self._handle is not None:
            _core.synchronize_event(self._handle)

    def elapsed_time(self, end_event: Event) -> float:
        """Waits for both events, and gives the milliseconds between them by the device's clock."""
        if not isinstance(end_event, Event):
            raise TypeError(f"elapsed_time: expected an Event, not {end_event!r}")
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("elapsed_time: both events have to be made with enable_timing=True")
        if self._handle is None or end_event._handle is None:
            raise ValueError("elapsed_time: both events have to be recorded first")
        return 1000 * _core.elapsed_time(self._handle, end_event._handle)
