"""Run an app until Ctrl-C."""

import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI


def run_server(app: FastAPI, host: str, port: int, log: Callable[[str], None]) -> None:
    """Serve `app` at `host` and `port`, and pass its address to `log`.

    The socket is opened here, so that a port in use is an ordinary error, and port 0 can be reported once assigned.
    """
    family, url_host = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a response's body waits for an ACK
        address = f"http://{url_host}:{listener.getsockname()[1]}"
        log(f"Serving POST {address}/predict. Try it at {address}/docs, and stop it with Ctrl-C.")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
