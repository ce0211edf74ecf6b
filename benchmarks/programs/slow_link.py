"""Two network devices, near and far, with a delay between them in each direction.

    slow_link.py FILE    the file holds the delay in seconds, and may change

It does what netem does, on kernels that lack that.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from pathlib import Path

SET_INTERFACE, IP_PACKETS_ALONE = 0x400454CA, 0x1001


def open_device(name: bytes) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, SET_INTERFACE, struct.pack("16sH22x", name, IP_PACKETS_ALONE))
    return device


near, far = open_device(b"near"), open_device(b"far")
print(flush=True)
under_way: deque[tuple[float, int, bytes]] = deque()
next_look = delay = 0.0
while True:
    if time.monotonic() > next_look:
        next_look, delay = time.monotonic() + 0.2, float(Path(sys.argv[1]).read_text() or delay)
    wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.2
    for device in select.select([near, far], [], [], wait)[0]:
        packet = os.read(device, 65536)
        under_way.append((time.monotonic() + delay, near + far - device, packet))
    while under_way and under_way[0][0] <= time.monotonic():
        try:
            os.write(*under_way.popleft()[1:])
        except OSError:  # the device is not up yet
            continue
