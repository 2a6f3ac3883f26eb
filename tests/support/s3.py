"""A real S3 server (moto) on loopback. It runs in a thread, so its objects survive `stop` and `start`."""

import logging
import os
import socket
import threading
import uuid
from contextlib import suppress


class S3Server:
    def __init__(self):
        # Bound but never listening: while the server is stopped, no other socket is given its port.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind(("127.0.0.1", 0))
        self.port = self._placeholder.getsockname()[1]
        self._server = None
        self._connections = set()

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def start(self):
        """Does nothing if already running."""
        if self._server:
            return
        from moto.server import create_backend_app
        from werkzeug.serving import ThreadedWSGIServer

        connections, app, one_at_a_time = self._connections, create_backend_app("s3"), threading.Lock()

        class Server(ThreadedWSGIServer):
            def process_request(self, request, address):
                connections.add(request)
                super().process_request(request, address)

            def shutdown_request(self, request):
                connections.discard(request)
                super().shutdown_request(request)

        def atomic_app(environ, start_response):
            # Unlike S3, moto checks a condition and then writes, with no lock between.
            if "HTTP_IF_NONE_MATCH" not in environ and "HTTP_IF_MATCH" not in environ:
                return app(environ, start_response)
            with one_at_a_time:
                return app(environ, start_response)

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = Server("127.0.0.1", self.port, atomic_app)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        """Refuse new connections and cut the open ones."""
        if not self._server:
            return
        self._server.shutdown()
        self._server.server_close()
        self._server = None
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.stop()
        self._placeholder.close()

    def new_bucket(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        name = f"bucket-{uuid.uuid4().hex[:12]}"
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].create_bucket(name, "us-east-1")
        return f"s3://{name}"
