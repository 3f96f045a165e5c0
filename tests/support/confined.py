"""Runs another project's program with an empty environment, a private home, and a network of one port.

The program gets a network namespace with only a loopback device. A socket that listens in there is handed out to this
process, which passes each connection on to the server.
"""

import json
import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str
    connections: list[tuple[bytearray, bytearray]]  # what the program sent, and what the server answered


def run_confined(command, port, home, folder, settings, timeout_s=300):
    """`settings` are its only variables, beside HOME and PATH."""
    ours, theirs = socket.socketpair()
    environment = {"HOME": str(home), "PATH": _PATH, **settings}
    inner = [sys.executable, "-I", __file__, json.dumps([theirs.fileno(), port, [*map(str, command)], environment])]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with theirs:
        process = subprocess.Popen(
            [*_UNSHARE, *inner], cwd=folder, env={"PATH": _PATH}, pass_fds=[theirs.fileno()], **pipes
        )
    with ours:
        descriptors = socket.recv_fds(ours, 1, 1)[1]
    assert descriptors, f"no network namespace: {process.communicate()[1]}"
    connections = []
    with socket.socket(fileno=descriptors[0]) as listener:
        threading.Thread(target=_accept, args=(listener, port, connections), daemon=True).start()
        try:
            stdout, stderr = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            process.kill()
            stdout, stderr = process.communicate()
        listener.shutdown(socket.SHUT_RDWR)
    return Outcome(process.returncode, stdout, stderr, connections)


def _accept(listener, port, connections):
    with suppress(OSError):
        while True:
            client = listener.accept()[0]
            connections.append((bytearray(), bytearray()))
            threading.Thread(target=_relay, args=(client, port, *connections[-1]), daemon=True).start()


def _relay(client, port, sent, answered):
    with client, socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
        routes = {client: (server, sent), server: (client, answered)}
        while data := (source := select.select(list(routes), [], [])[0][0]).recv(2**16):
            target, record = routes[source]
            record += data
            target.sendall(data)


def _enter(descriptor, port, command, environment):
    assert [name for _, name in socket.if_nameindex() if name != "lo" and _has_address(name)] == []
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with socket.socket(fileno=descriptor) as parent, socket.create_server(("127.0.0.1", port)) as listener:
        socket.send_fds(parent, [b"."], [listener.fileno()])
    os.execvpe(command[0], command, environment)


def _has_address(device):
    """Some kernels give each namespace idle tunnel devices."""
    return bool(subprocess.check_output(["ip", "-oneline", "address", "show", "dev", device]))


if __name__ == "__main__":
    _enter(*json.loads(sys.argv[1]))
