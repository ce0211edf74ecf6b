"""With this folder on PYTHONPATH, every player that a test starts calls through ``grpc_relay``."""

import sys

if "--mlagents-port" in sys.orig_argv:
    import grpc
    import grpc_relay

    grpc.insecure_channel = grpc_relay.RelayChannel
