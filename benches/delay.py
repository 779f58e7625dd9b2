"""A TCP proxy that delays each chunk sent to Redis by 1 ms, to simulate a Redis in another availability zone.

Usage: delay.py LISTEN_PORT UPSTREAM_PORT
"""

import socket
import sys
import threading
import time
from contextlib import suppress


def copy_stream(
    source: socket.socket, destination: socket.socket, delay_seconds: float
) -> None:
    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            time.sleep(delay_seconds)
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)


def main(listen_port: int, upstream_port: int) -> None:
    listener = socket.create_server(("127.0.0.1", listen_port))
    while True:
        downstream, upstream = (
            listener.accept()[0],
            socket.create_connection(("127.0.0.1", upstream_port)),
        )
        for arguments in ((downstream, upstream, 0.001), (upstream, downstream, 0)):
            threading.Thread(target=copy_stream, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
