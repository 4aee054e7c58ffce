"""Compress a reply, where its caller allows that and it is worth the time."""

import zlib
from typing import NamedTuple

from opserve.http.formats import preferences
from opserve_client.wire.message import Body

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_LEVEL = 1  # floats gain little from more
_SAMPLES, _SAMPLE_BYTES = 16, 512
# Most clients allow gzip unasked. zlib takes floats at about 40 MB/s, which is slower than a local
# network, and is quick only on what shrinks a lot, such as masks and labels.
_LEAST_RATIO = 3


class Coding(NamedTuple):
    name: str
    is_required: bool  # the caller refuses a plain reply

    def compress(self, body: Body) -> Body | None:
        """None if the body is better sent as it is."""
        if not self.is_required:
            sample = _sample(body)
            if len(zlib.compress(sample, _LEVEL)) * _LEAST_RATIO > len(sample):
                return None
        compressor = zlib.compressobj(_LEVEL, wbits=_WINDOW_BITS[self.name])
        pieces = [*map(compressor.compress, body.pieces), compressor.flush()]
        return Body(sum(map(len, pieces)), pieces)


def allowed_coding(accept_encoding: str) -> Coding | None:
    qualities = preferences(accept_encoding)
    is_required = qualities.get("identity", qualities.get("*", 1)) == 0
    return next((Coding(n, is_required) for n in _WINDOW_BITS if qualities.get(n, 0) > 0), None)


def _sample(body: Body) -> bytes:
    """Evenly spaced stretches of a body, or all of a short one."""
    step = max(_SAMPLE_BYTES, body.length // _SAMPLES)
    parts, start = [], 0  # of the present piece
    for piece in body.pieces:
        for at in range(-(start % step), len(piece), step):
            parts.append(piece[max(at, 0) : max(at + _SAMPLE_BYTES, 0)])
        start += len(piece)
    return b"".join(parts)
