"""Real vLLM servers on loopback, and a proxy for the faults that they cannot be made to have."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import urllib3

from tests.support.ranks import free_port

KEY = "key-of-the-test-servers"
CONTEXT = 256
ENVIRONMENT = {
    "VLLM_API_KEY": KEY,
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}


class Server:
    """A stock `vllm serve` in a process group of its own."""

    def __init__(self, model_dir, *flags, logprobs_mode="processed_logprobs", **environment):
        self.model_dir, port = model_dir, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log = Path(model_dir).with_name(f"server-{port}.log")
        self._environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"} | environment
        self._command = [
            *(Path(sys.executable).with_name("vllm"), "serve", model_dir, "--host", "127.0.0.1", "--port", str(port)),
            *("--logprobs-mode", logprobs_mode, "--dtype", "float32", "--max-model-len", str(CONTEXT)),
            *("--enforce-eager", "--kv-cache-memory-bytes", "100000000", *flags),
        ]
        self._process = None

    def start(self):
        if self._process is None:
            with self._log.open("a") as log:
                options = {"stdout": log, "stderr": log, "env": self._environment, "start_new_session": True}
                self._process = subprocess.Popen(self._command, **options)
        return self

    def wait(self):
        self.start()
        deadline = time.monotonic() + 400
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(urllib3.exceptions.HTTPError):
                if self.call("GET", "/health").status == 200:
                    return self
            time.sleep(0.3)
        raise AssertionError(f"vLLM did not start:\n{self._log.read_text()[-4000:]}")

    def call(self, method, route, body=None):
        headers = {"Authorization": f"Bearer {KEY}"}
        return urllib3.request(method, self.url + route, json=body, headers=headers, retries=False, timeout=60)

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        if self._process is not None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


@contextmanager
def proxy(server, meddle):
    """The URL of a proxy. `meddle(route, body, forward)` gives the JSON to answer with, or an error status."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")

            def forward():
                response = server.call(self.command, self.path, body)
                return response.json() if response.status == 200 else response.status

            reply = meddle(self.path, body, forward)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def is_rollout(route, body):
    """Whether a request asks for a group, and is not the probe after a sync."""
    return route == "/v1/completions" and "stop_token_ids" in body
