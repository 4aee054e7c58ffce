"""MiniLM behind a plain FastAPI server round ONNX Runtime, with raw bytes in and out."""

import os

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def serve(host: str, port: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(os.environ["MODEL_FILE"], options)
    app = FastAPI()

    def run(body: bytes) -> Response:
        tensors = np.frombuffer(body, np.int64).reshape(len(INPUTS), 1, -1)
        return Response(session.run(None, dict(zip(INPUTS, tensors, strict=True)))[0].tobytes())

    @app.post("/in-turn")
    async def in_turn(request: Request) -> Response:
        return run(await request.body())

    @app.post("/on-threads")
    async def on_threads(request: Request) -> Response:
        return await run_in_threadpool(run, await request.body())

    uvicorn.run(app, host=host, port=port, log_level="warning", timeout_keep_alive=600)
