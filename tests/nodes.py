"""Machines for Ray, made of Linux namespaces. They have no connection to the outside."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HEAD, SECOND = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
# A namespace's first process must reap orphans. All the others die with it.
_INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(flush=True)
sys.stdin.read()
"""
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_worker_niceness": "0",  # or other tests would starve these
    # A dead node is noticed in seconds, and not in half a minute.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


def can_isolate():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return not subprocess.run(
        [*_UNSHARE, "--map-root-user", "true"], capture_output=True
    ).returncode


class Node(contextlib.AbstractContextManager):
    def __init__(self, beside=None):
        """A second node shares the first's user namespace, so that the two can be linked."""
        outer = [] if beside is None else beside._enter("--user")
        command = [*outer, *_UNSHARE, *["--map-root-user"] * (beside is None)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = psutil.Popen([*command, sys.executable, "-c", _INIT], **pipes)
        self._holder.stdout.readline()
        (self._first,) = self._holder.children()
        self.pid = self._first.pid
        self.temporary = Path(tempfile.mkdtemp(prefix="node"))  # short, for Ray's sockets
        self.run("ip", "link", "set", "lo", "up")

    def __exit__(self, *exception):
        """Also how a test pulls the plug."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first.kill()
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait()
        shutil.rmtree(self.temporary, ignore_errors=True)

    def start(self, *command, **options):
        inside = [*self._enter("--user", "--net", "--pid", "--mount"), f"--wdns={Path.cwd()}"]
        variables = os.environ | _ENVIRONMENT | {"TMPDIR": str(self.temporary)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return psutil.Popen([*inside, *map(str, command)], env=variables, **pipes | options)

    def run(self, *command, status=0):
        with tempfile.TemporaryFile("w+") as output:  # Ray's daemons would keep a pipe open
            ended = self.start(*command, stdout=output).wait(300)
            output.seek(0)
            text = output.read()
        assert ended == status, text
        return text

    def start_ray(self, address, cpus):
        role = (
            ["--head", "--include-dashboard=false"] if address == HEAD else ["--address", ADDRESS]
        )
        sizes = ["--num-cpus", cpus, "--num-gpus", 0, "--object-store-memory", 200_000_000]
        self.run(
            *_RAY, "start", *role, *sizes, "--node-ip-address", address, "--disable-usage-stats"
        )

    def processes(self, word):
        """Those in this node whose command line holds the word."""
        found, own = [], Path(f"/proc/{self.pid}/ns/net").readlink()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_inside = Path(f"/proc/{process.pid}/ns/net").readlink() == own
                if is_inside and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def give_address(self, device, address):
        self.run("ip", "address", "add", f"{address}/24", "dev", device)
        self.run("ip", "link", "set", device, "up")
        self.run("ip", "route", "add", "default", "dev", device)  # Ray finds its address by this

    def run_outside_pids(self, *command):
        subprocess.run([*self._enter("--user", "--net"), *map(str, command)], check=True)

    def _enter(self, *namespaces):
        return ["nsenter", "--target", str(self.pid), "--preserve-credentials", *namespaces]


def link(head, second, name="wire"):
    """A cable between two nodes. The head keeps its address on a bridge, so it outlives them."""
    head.run_outside_pids(
        "ip", "link", "add", name, "type", "veth", "peer", "eth0", "netns", second.pid
    )
    head.run("ip", "link", "set", name, "master", "eth0", "up")


def make_head():
    head = Node()
    head.run("ip", "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge")
    head.give_address("eth0", HEAD)
    return head
