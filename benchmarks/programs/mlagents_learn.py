"""mlagents-learn, unchanged but for listening on loopback and not on every interface."""

import grpc._server
from mlagents.trainers.learn import main

_add_port = grpc._server._Server.add_insecure_port
# At import, so that it holds in the worker processes too, however they are started.
grpc._server._Server.add_insecure_port = lambda server, address: _add_port(
    server, address.replace("[::]", "127.0.0.1")
)

if __name__ == "__main__":
    main()
