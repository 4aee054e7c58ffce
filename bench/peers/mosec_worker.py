"""The class that Mosec imports in its worker process."""

import mosec

from bench.peers.servers import smooth_bytes


class Smoother(mosec.Worker):  # type: ignore[misc]
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> bytes:
        return smooth_bytes(data)

    def serialize(self, data: bytes) -> bytes:
        return data
