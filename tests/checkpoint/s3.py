"""A real S3 server on loopback: moto's. SIGUSR1 closes its port, and SIGUSR2 opens it again."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

SECRET = "dummy-secret-word"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_MAX_ATTEMPTS": "1",
    "NO_PROXY": "*",
}


class Server(NamedTuple):
    pid: int
    port: int

    @property
    def options(self):
        endpoint = f"http://localhost:{self.port}"
        return {"key": "dummy-key", "secret": SECRET, "endpoint_url": endpoint}

    def files(self):
        """Return a client that owes nothing to abreast. Call it on a rank."""
        import s3fs

        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def switch(self, *, on):
        os.kill(self.pid, signal.SIGUSR2 if on else signal.SIGUSR1)
        while True:
            with socket.socket() as probe:
                if (probe.connect_ex(("127.0.0.1", self.port)) == 0) == on:
                    return
            time.sleep(0.01)


@contextmanager
def running():
    """The bucket `runs` is empty. In `full`, other objects fill the first page of a listing."""
    environment = {**os.environ, **ENVIRONMENT}
    command = [sys.executable, "-I", __file__]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process.pid, int(process.stdout.readline()))
        finally:
            process.kill()


def serve():
    import logging

    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.disable(logging.CRITICAL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
    application, port = create_backend_app("s3"), 0
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    for bucket in ("runs", "full"):
        backend.create_bucket(bucket, "us-east-1")
    for number in range(1010):
        backend.put_object("full", f"a/log-{number}", b"x")
    while True:
        server = make_server("127.0.0.1", port, application, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        if not port:
            print(port := server.port, flush=True)
        signal.sigwait([signal.SIGUSR1])
        server.shutdown()
        signal.sigwait([signal.SIGUSR2])


if __name__ == "__main__":
    serve()
