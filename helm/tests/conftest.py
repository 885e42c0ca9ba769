import re
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from cluster import Namespace
from cluster import start as start_cluster
from node import Node
from support import HOOKLATCH, TOOLS, Process, run, wait_for


class Postgres:
    def __init__(self, url):
        self.superuser, self.address = url, f"127.0.0.1:{urlsplit(url).port}"

    def url(self, role, database):
        """A role's password is its name."""
        return f"postgres://{role}:{role}@{self.address}/{database}"

    def sql(self, script, url=None, check=True):
        psql = (TOOLS / "postgres").resolve().with_name("psql")
        return run(psql, "-XAtq", "-vON_ERROR_STOP=1", url or self.superuser, input=script, check=check).stdout

    def stand_in(self, env):
        """Does what the postgres image's entrypoint does with its environment."""
        self.sql(f"create role postgres login password '{env['POSTGRES_PASSWORD']}';")
        self.sql(f"create database {env['POSTGRES_DB']} owner postgres;")


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """PostgreSQL and NATS, from `hooklatch dev`, which can run them for root too."""
    folder = tmp_path_factory.mktemp("servers")
    (folder / "hooklatch.toml").write_text("""
        environment = "servers"
        ingress.listen = "127.0.0.1:0"
        admin.listen = "127.0.0.1:0"
        stream.max_size = "64 MiB"
        sources.unused = { provider = "stripe", secrets = ["unused"] }
    """)
    with Process([HOOKLATCH, "--config", "hooklatch.toml", "dev"], folder / "log") as dev:
        nats = wait_for(f"hooklatch dev, see {folder}", lambda: re.search(r"nats://[\d.:]+", dev.log.read_text()))
        yield SimpleNamespace(nats=nats[0], postgres=Postgres((folder / ".hooklatch/postgres/url").read_text()))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def namespace(cluster, request):
    return Namespace(cluster, "-".join(re.findall("[a-z]+", request.node.name)[-6:]))


@pytest.fixture
def node(namespace, servers, tmp_path):
    with Node(namespace, tmp_path, servers.postgres) as started:
        yield started
