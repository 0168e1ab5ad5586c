"""A real S3 protocol server (moto), for a script that runs through the fixture `offline`.

The test calls `s3(script, *arguments)`, which `from bucket import s3` gives beside `from isolation import offline`.
The script finds an empty `s3://bucket`, and so do the processes that it starts. Server and clients share one network
namespace, in which there is only loopback.
"""

import logging
import os
import runpy
import sys
import threading
import time
import urllib.request

import pytest

_PORT = 9000
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_PORT}",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    **dict.fromkeys(["AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"]),
    **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"]),
}
_servers = []


def _start():
    from moto.server import ThreadedMotoServer

    _servers.append(ThreadedMotoServer("127.0.0.1", _PORT, verbose=False))
    _servers[-1].start()


def drop(seconds):
    """From the script: have the server refuse connections for a while. It keeps what it holds."""
    _servers.pop().stop()
    threading.Thread(target=lambda: (time.sleep(seconds), _start()), daemon=True).start()


def serve(script, *arguments):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    _start()
    urllib.request.urlopen(urllib.request.Request(f"{ENVIRONMENT['AWS_ENDPOINT_URL']}/bucket", method="PUT")).close()
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


@pytest.fixture
def s3(offline, tmp_path_factory):
    """Runs a script, given as its path or its text, as `offline` does."""
    pytest.importorskip("moto")

    def run(script, *arguments, env=None, **options):
        if isinstance(script, str):
            text, script = script, tmp_path_factory.mktemp("s3") / "script.py"
            script.write_text(text)
        launch = "import sys, bucket; bucket.serve(*sys.argv[1:])"
        return offline("-c", launch, script, *arguments, env={**ENVIRONMENT, **(env or {})}, **options)

    return run
