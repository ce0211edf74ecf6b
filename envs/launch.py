"""Starting and ending as a Unity build does: its arguments, its log and its exit status."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path

import grpc

from .connection import Closed
from .messages import ProtocolError

log = logging.getLogger(__name__)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stand-in", description=description, allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, help="the trainer's port")
    parser.add_argument("--port", type=int, help="the same, as builds before 0.15 take it")
    parser.add_argument("-logFile", metavar="PATH", help="default, or '-': standard output")
    parser.add_argument("-nographics", action="store_true", help="accepted; has no effect")
    parser.add_argument("-batchmode", action="store_true", help="accepted; has no effect")
    return parser


def at_least_one(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def serve(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    subject: str,
    run: Callable[[grpc.Channel], None],
) -> int:
    port = arguments.mlagents_port or arguments.port
    if port is None:
        parser.error("give the trainer's port as --mlagents-port")
    try:
        _start_log(arguments.logFile)
    except OSError as error:
        parser.error(f"cannot write the log file: {error}")
    log.info("stand-in for %s, not Unity", subject)

    # gRPC would otherwise send even loopback traffic to the proxy named in http_proxy.
    options = [("grpc.enable_http_proxy", 0)]
    address = f"127.0.0.1:{port}"
    with grpc.insecure_channel(address, options) as channel:
        try:
            run(channel)
        except Closed as reason:
            log.info("closed by %s", reason)
        except grpc.RpcError as error:
            log.error("no trainer at %s: %s", address, error.details())
            return 1
        except ProtocolError as error:
            log.error("protocol error: %s", error)
            return 1
        except KeyboardInterrupt:
            log.info("interrupted")
            return 130
        except Exception:
            log.exception("crashed")
            return 1
    return 0


def _start_log(path: str | None) -> None:
    handler: logging.Handler
    if path is None or path == "-":
        handler = logging.StreamHandler(sys.stdout)
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, mode="w", encoding="utf-8")
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])
