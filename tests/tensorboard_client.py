"""Start TensorBoard's own command on a folder, and print the tags of the curves that it serves."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time

import psutil


def served_tags(command, folder):
    words = [*command, "--logdir", str(folder), "--port", "0"]
    with psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            said = ""
            while not (address := re.search(r"http://localhost:(\d+)", said)):
                line = server.stdout.readline()
                assert line, said
                said += line
            for _ in range(300):
                connection = http.client.HTTPConnection("localhost", int(address[1]), timeout=30)
                connection.request("GET", "/data/plugin/scalars/tags")
                runs = json.load(connection.getresponse())
                connection.close()
                if tags := sorted({tag for run in runs.values() for tag in run}):
                    return tags
                time.sleep(0.1)
            return []
        finally:
            for process in (*server.children(recursive=True), server):
                with contextlib.suppress(psutil.NoSuchProcess):  # a launcher ends with its child
                    process.kill()


if __name__ == "__main__":
    print(*served_tags(sys.argv[1:2], sys.argv[2]), sep="\n")
