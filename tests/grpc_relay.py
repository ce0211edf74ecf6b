"""A gRPC channel whose calls are made by another process, and so by any release of grpcio.

``UNITY_GRPC_PYTHON`` names that process's Python. It runs this file, which must suit Python 3.6.
"""

import contextlib
import os
import pickle
import subprocess
import sys

import grpc
from grpc import _grpcio_metadata  # 1.10.0 has its version nowhere else

EXCHANGE = "/communicator_objects.UnityToExternalProto/Exchange"


class CallError(grpc.RpcError):
    def code(self):
        return grpc.StatusCode[self.args[0]]

    def details(self):
        return self.args[1]


class RelayChannel:
    def __init__(self, address, options=()):
        python = os.environ.get("UNITY_GRPC_PYTHON", sys.executable)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([python, "-I", __file__], **pipes)
        _write(self.process.stdin, (address, list(options)))
        self.version = pickle.load(self.process.stdout)

    def start(self, request, method=EXCHANGE, timeout=None):
        _write(self.process.stdin, (method, request, timeout))

    def finish(self):
        result = pickle.load(self.process.stdout)
        if isinstance(result, tuple):
            raise CallError(*result)
        return result

    def unary_unary(self, method, serialize=bytes, parse=bytes):
        def call(message):
            self.start(serialize(message), method)
            return parse(self.finish())

        return call

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _write(pipe, value):
    pickle.dump(value, pipe, protocol=4)
    pipe.flush()


def _relay(requests, results):
    channel = grpc.insecure_channel(*pickle.load(requests))
    _write(results, _grpcio_metadata.__version__)
    while True:
        method, request, timeout = pickle.load(requests)
        try:
            _write(results, channel.unary_unary(method)(request, timeout=timeout))
        except grpc.RpcError as error:
            _write(results, (error.code().name, error.details()))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        _relay(sys.stdin.buffer, sys.stdout.buffer)
    os._exit(0)
