"""A local worker process: it maps the front end's buffers and answers its orders in turn."""

import gc
import json
import mmap
import os
import pickle
import socket
import sys
import threading
import time
from typing import NoReturn

import numpy as np

from opserve.worker import link
from opserve.worker.jobs import Answer, WorkerConfig
from opserve.worker.runner import Runner
from opserve_kernels.dtypes import NUMPY_DTYPES, HostArray
from opserve_kernels.errors import BackendError, DeviceLostError


class WorkerProcess:
    def __init__(self, orders: socket.socket, descriptors: socket.socket) -> None:
        self._orders = orders
        self._descriptors = descriptors
        self._sending = threading.Lock()
        self._buffers: dict[int, HostArray] = {}
        self._runner: Runner | None = None

    def _send(self, message: object) -> None:
        with self._sending:
            try:
                self._orders.sendall(link.frame(message))
            except OSError:  # the front end is gone
                os._exit(0)

    def _beat(self) -> None:
        while True:
            time.sleep(link.HEARTBEAT_SECONDS)
            self._send(self._runner.usage() if self._runner else None)

    def _fail(self, reason: Exception) -> NoReturn:
        self._send(link.Failed(str(reason)))
        os._exit(1)  # a broken CUDA context can hang an orderly exit

    def serve(self, config: WorkerConfig) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            if config.gpu is not None:
                from opserve_kernels.backends.cuda.gpu import count_gpus

                self._send(link.GpuCount(count_gpus()))
            runner = self._runner = Runner(config)
            gc.freeze()
            self._send(runner.hello)
            stream = self._orders.makefile("rb")
            while header := stream.read(link.LENGTH.size):
                message = pickle.loads(stream.read(*link.LENGTH.unpack(header)))
                if isinstance(message, link.Order):
                    self._send(self._carry_out(runner, message))
                elif message.buffer in self._buffers:
                    runner.backend.unpin(self._buffers.pop(message.buffer))
        except (BackendError, DeviceLostError) as error:
            self._fail(error)
        except ConnectionError:
            pass
        os._exit(0)

    def _carry_out(self, runner: Runner, order: link.Order) -> Answer:
        for batch in order.new_buffers:
            _, descriptors, _, _ = socket.recv_fds(self._descriptors, 1, len(batch))
            for (number, size), descriptor in zip(batch, descriptors, strict=True):
                self._buffers[number] = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
                os.close(descriptor)
                runner.backend.pin(self._buffers[number])
        inputs = {name: self._view(*place) for name, place in order.inputs.items()}
        outputs = {name: self._view(*place) for name, place in order.outputs.items()}
        return runner.answer(order.job, inputs, outputs, self._view(*order.stop_flag).item)

    def _view(self, buffer: int, offset: int, size: int, dtype: str) -> HostArray:
        return np.ndarray(
            size, NUMPY_DTYPES[dtype], self._buffers[buffer] if size else None, offset
        )


if __name__ == "__main__":
    orders, descriptors, config = map(json.loads, sys.argv[1:])
    process = WorkerProcess(socket.socket(fileno=orders), socket.socket(fileno=descriptors))
    process.serve(WorkerConfig(*config))
