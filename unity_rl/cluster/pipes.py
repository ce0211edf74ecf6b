"""Messages between the trainer and the process that it starts to talk to Ray."""

import contextlib
import pickle
import threading
from queue import Empty, SimpleQueue
from typing import IO, Any


class MessagePipe:
    """Threads do the reading and writing, so a frozen process at the far end holds up nobody."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._received: SimpleQueue[Any] = SimpleQueue()
        self._unsent: SimpleQueue[Any] = SimpleQueue()
        self.reader = threading.Thread(target=self._read, args=(incoming,), daemon=True)
        self._writer = threading.Thread(target=self._write, args=(outgoing,), daemon=True)
        self.reader.start()
        self._writer.start()

    def send(self, message: Any) -> None:
        self._unsent.put(message)

    def receive(self, timeout: float | None = None) -> Any:
        """None if nothing comes in time. Raises ``EOFError`` once the far end has gone."""
        try:
            message = self._received.get(timeout=timeout)
        except Empty:
            return None
        if message is None:
            self.stop_receiving()  # for the next call
            raise EOFError
        return message

    def stop_receiving(self) -> None:
        self._received.put(None)

    def close(self, timeout: float) -> None:
        """After what has been sent."""
        self._unsent.put(None)
        self._writer.join(timeout)

    def _read(self, file: IO[bytes]) -> None:
        try:
            with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError), file:
                while True:
                    self._received.put(pickle.load(file))
        finally:
            self.stop_receiving()

    def _write(self, file: IO[bytes]) -> None:
        with contextlib.suppress(OSError), file:
            while (message := self._unsent.get()) is not None:
                pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)
                file.flush()
