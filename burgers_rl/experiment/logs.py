"""Log rows as CSV and as TensorBoard events."""

import csv
import io
import time
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

Row = dict[str, float]


def to_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _records(rows: Sequence[Row], first: bool) -> list[bytes]:
    """Records for an event file. torch's SummaryWriter would take a second to import."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    now = time.time()
    events = [Event(wall_time=now, file_version="brain.Event:2")] if first else []
    for row in rows:
        event = Event(wall_time=now - rows[-1]["seconds"] + row["seconds"], step=int(row["steps"]))
        for tag in sorted(row.keys() - {"steps"}):
            event.summary.value.add(tag=tag, simple_value=row[tag])
        events.append(event)
    buffers = [io.BytesIO() for _ in events]
    for event, buffer in zip(events, buffers, strict=True):
        RecordWriter(buffer).write(event.SerializeToString())
    return [buffer.getvalue() for buffer in buffers]


def append_events(path: Path, rows: Sequence[Row], written: int | None) -> None:
    """Bring an event file up to `rows` in place: a running TensorBoard loses a replaced file.

    `written` is the number of rows that it holds, if known. Otherwise its size tells, since a
    row's record always has the same length, and a torn end is cut off.
    """
    records = _records(rows[written:], first=written is None)
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        if written is None:
            size = file.tell()
            ends = [end for end in accumulate(map(len, records)) if end <= size]
            file.truncate(ends[-1] if ends else 0)
            records = records[len(ends) :]
        file.write(b"".join(records))
