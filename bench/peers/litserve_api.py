"""The class that LitServe imports in its worker process. A file upload is its way to take bytes."""

import litserve
from fastapi import Request, Response

from bench.peers.servers import smooth_bytes


class Smoother(litserve.LitAPI):  # type: ignore[misc]
    def decode_request(self, request: Request) -> bytes:
        data: bytes = request["label"].file.read()
        return data

    def predict(self, data: bytes) -> bytes:
        return smooth_bytes(data)

    def encode_response(self, data: bytes) -> Response:
        return Response(data)
