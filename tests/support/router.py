"""The real vllm-router, on loopback."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from hookspecs.testing import free_port, wait_until


@contextmanager
def router(*flags):
    """Gives a client of it."""
    port = free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", *flags, "--log-level", "error"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-startup-check-interval", "1"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def ready():
        assert process.poll() is None, "the router exited"
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with subprocess.Popen(command) as process, client:
        try:
            wait_until(ready, 60)
            yield client
        finally:
            process.kill()
