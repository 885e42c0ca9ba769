"""Where the programs are, and ways to run and wait for them."""

import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/hooklatch"
TOOLS = Path(os.environ["HOOKLATCH_TOOLS"]).resolve() / "bin"
HOOKLATCH = Path(os.environ["HOOKLATCH"]).resolve()
# Where `cargo build --example custom-effect` puts it.
CUSTOM_EFFECT = Path(os.environ.get("CUSTOM_EFFECT", HOOKLATCH.parent / "examples/custom-effect")).resolve()
SAMPLES = sorted(path.name.removesuffix("-values.yaml") for path in (CHART / "ci").iterdir())


def run(*command, check=True, **options):
    """Gives the finished process, with both of its outputs in `stdout`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(command, text=True, timeout=150, check=False, **pipes, **options)
    assert not check or result.returncode == 0, result.stdout
    return result


def sample(name):
    return f"--values={CHART}/ci/{name}-values.yaml"


def render(*arguments, values=None, release="hooklatch"):
    """The chart's objects, by kind and name."""
    output = run(
        TOOLS / "helm", "template", release, CHART, *arguments, "--values=-", input=yaml.safe_dump(values or {})
    )
    objects = [item for item in yaml.safe_load_all(output.stdout) if item]
    named = {(item["kind"], item["metadata"]["name"]): item for item in objects}
    assert len(named) == len(objects), "two objects share a name"
    return named


def wait_for(what, probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return found


def http(url, body=None, headers=None, method=None, tls=None):
    """Gives the status and the text. The status is 0 if there is no connection."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    try:
        with opener.open(urllib.request.Request(url, body, headers or {}, method=method), timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_open(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0


class Process:
    def __init__(self, command, log, env=None):
        self.log, self.env = log, env
        with log.open("w") as file:
            self.child = subprocess.Popen(command, stdout=file, stderr=file, cwd=log.parent, env=env)

    def stop(self):
        self.child.terminate()
        try:
            self.child.wait(30)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
