"""Logs as JSON lines on standard error. A thread writes them, so a slow reader stalls no call."""

import atexit
import logging
import sys
import threading
import time
from collections import deque
from datetime import UTC, datetime
from typing import Any

import orjson

_FLUSH_SECONDS = 0.05
_pending: deque[dict[str, Any]] = deque(maxlen=10_000)  # past this the oldest lines are dropped
_writing = threading.Lock()
_threshold = logging.CRITICAL + 1


def log(level: int, message: str, **fields: Any) -> None:
    """Queue a log line. This is cheaper than `logging`, which matters since every call logs."""
    if level >= _threshold:
        _pending.append({"time": time.time(), "level": level, "message": message, **fields})


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        request_id = {"request_id": record.request_id} if hasattr(record, "request_id") else {}
        log(record.levelno, text, **request_id)


def flush() -> None:
    if not _writing.acquire(timeout=1):
        return
    try:
        lines = []
        while _pending:
            entry = _pending.popleft()
            entry["time"] = datetime.fromtimestamp(entry["time"], UTC)
            entry["level"] = logging.getLevelName(entry["level"]).lower()
            lines.append(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
        if lines:
            with open(sys.stderr.fileno(), "wb", closefd=False) as stream:
                stream.write(b"".join(lines))
    except OSError:
        pass  # nobody is reading
    finally:
        _writing.release()


def _flush_forever() -> None:
    while True:
        time.sleep(_FLUSH_SECONDS)
        flush()


def start(level: str) -> None:
    global _threshold
    _threshold = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[_Handler()], level=logging.WARNING, format="%(message)s")
    logging.getLogger("opserve").setLevel(_threshold)
    threading.Thread(target=_flush_forever, name="logs", daemon=True).start()
    atexit.register(flush)
