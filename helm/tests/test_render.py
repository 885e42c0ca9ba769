"""What the templates make of values, with no server."""

import json
import re
import tomllib

import pytest
import yaml
from support import CHART, HOOKLATCH, ROOT, SAMPLES, TOOLS, render, run, sample

EXTERNAL = {"image": {"repository": "shipping", "tag": "0.1.0"}, "config": {"kind": "external"}}


def pod(objects, component, kind="Deployment"):
    return objects[kind, f"hooklatch-{component}"]["spec"]["template"]


def config(objects, name="config"):
    return tomllib.loads(objects["ConfigMap", f"hooklatch-{name}"]["data"]["hooklatch.toml"])


def secrets(container):
    return [source["secretRef"]["name"] for source in container["envFrom"]]


@pytest.mark.parametrize("values", [[], *([sample(name)] for name in SAMPLES)], ids=["defaults", *SAMPLES])
def test_lint(values):
    assert "0 chart(s) failed" in run(TOOLS / "helm", "lint", "--strict", CHART, *values).stdout


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("config_map", ["config", "ingress"])
def test_hooklatch_accepts_the_configuration(name, config_map, tmp_path):
    for file, text in render(sample(name))["ConfigMap", f"hooklatch-{config_map}"]["data"].items():
        (tmp_path / file).write_text(text)
    assert "is valid" in run(HOOKLATCH, "--config", tmp_path / "hooklatch.toml", "check").stdout


def test_hooklatch_accepts_the_configuration_for_compose():
    assert "is valid" in run(HOOKLATCH, "--config", ROOT / "examples/compose/hooklatch.toml", "check").stdout


def test_the_chart_and_compose_name_this_version():
    version = run(HOOKLATCH, "--version").stdout.split()[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert f"image: hooklatch:{version}\n" in (ROOT / "compose.yaml").read_text()


def test_values_become_the_same_toml():
    table = {
        "kind": "external",
        "numbers": [0, -3, 0.5, 25_000_000],
        "flags": {"off": False, "empty": {}, "none": [], "blank": ""},
        "a.key with spaces": {"é": '"quoted" \\ <b>{{ body.x }}</b> {% if x %}\n\tnext line 🙂\n'},
        "rules": [{"nested": {"a.b": [{"deep": 1}]}}],
    }
    objects = render(sample("trial"), values={"effects": {"x": EXTERNAL | {"config": table}}})
    # As JSON, so that 3 and 3.0 differ.
    assert json.dumps(config(objects)["effects"]["x"], sort_keys=True) == json.dumps(table, sort_keys=True)


def test_each_pod_gets_only_its_own_secrets():
    objects = render(sample("production"), values={"effects": {"shipping": EXTERNAL | {"secrets": ["carrier"]}}})
    expected = {
        "ingress": ["stream", "stripe"],
        "inbox": ["stream", "database"],
        "admin": ["stream", "database", "crm-database", "admin"],
        "effect-access": ["stream", "database", "access"],
        "effect-contacts": ["stream", "crm-database"],
        "effect-mail": ["stream", "database", "smtp"],
        "effect-shipping": ["stream", "database", "carrier"],
    }
    for component, names in expected.items():
        spec = pod(objects, component)["spec"]
        assert secrets(spec["containers"][0]) == names
        assert [volume["secret"]["secretName"] for volume in spec["volumes"] if "secret" in volume] == names
    migration = pod(objects, "migrate", "Job")["spec"]
    assert secrets(migration["initContainers"][0]) == ["stream", "database", "crm-database", "database-owner"]
    assert secrets(migration["containers"][0]) == ["stream", "database", "database-owner"]
    assert set(config(objects, "ingress")) == {"environment", "ingress", "sources", "stream"}


def test_a_service_overrides_the_defaults_and_no_other_service():
    digest = "sha256:" + "0" * 64
    own = {"replicas": 0, "resources": {"limits": {"memory": "2Gi"}}, "image": {"repository": "other", "tag": "2"}}
    values = {"image": {"digest": digest}, "defaults": {"replicas": 3}, "effects": {"mail": own}}
    objects = render(sample("production"), values=values)

    def facts(component):
        (container,) = pod(objects, component)["spec"]["containers"]
        replicas = objects["Deployment", f"hooklatch-{component}"]["spec"].get("replicas")
        return replicas, container["image"], container["resources"]["limits"]["memory"]

    assert facts("effect-mail") == (0, "other:2", "2Gi")
    assert facts("inbox") == (3, f"registry.example.com/hooklatch@{digest}", "512Mi")
    assert facts("ingress")[0] is None, "an upgrade would undo what the HPA chose"


@pytest.mark.parametrize(
    ("change", "unchanged"),
    [
        ("effects.mail.config.concurrency=2", {"ingress"}),
        ("config.sources.billing.tolerance=60s", set()),
        (r"files.receipt\.html=new", set()),
        ("inbox.replicas=2", {"ingress", "inbox", "admin", "effect-mail"}),
    ],
)
def test_a_changed_configuration_rolls_the_pods(change, unchanged):
    before, after = render(sample("production")), render(sample("production"), f"--set={change}")
    components = ["ingress", "inbox", "admin", "effect-mail"]
    assert {name for name in components if pod(before, name) == pod(after, name)} == unchanged


def test_a_pod_has_time_to_drain_and_is_spread_and_budgeted():
    objects = render(sample("production"))
    for component in ("ingress", "admin", "effect-access"):
        template = pod(objects, component)
        spec, selector = template["spec"], {"matchLabels": template["metadata"]["labels"]}
        sleep = spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert spec["terminationGracePeriodSeconds"] > sleep + 25
        assert [rule["labelSelector"] for rule in spec["topologySpreadConstraints"]] == [selector, selector]
        assert objects["PodDisruptionBudget", f"hooklatch-{component}"]["spec"]["selector"] == selector


def test_only_webhooks_are_exposed():
    (rule,) = render(sample("production"))["Ingress", "hooklatch-ingress"]["spec"]["rules"]
    routes = [(path["path"], path["backend"]["service"]) for path in rule["http"]["paths"]]
    assert routes == [("/hooks", {"name": "hooklatch-ingress", "port": {"name": "http"}})]
    (rule,) = render(sample("kafka"))["HTTPRoute", "hooklatch-ingress"]["spec"]["rules"]
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": "/hooks"}}]
    assert rule["backendRefs"] == [{"name": "hooklatch-ingress", "port": 8080}]


def test_network_policies_open_only_ingress_to_everyone():
    objects = render(sample("production"))
    peers = {
        (name, rule["ports"][0]["port"]): rule.get("from")
        for (kind, name), policy in objects.items()
        if kind == "NetworkPolicy"
        for rule in policy["spec"]["ingress"]
    }
    assert [port for port, allowed in peers.items() if not allowed] == [("hooklatch-ingress", "http")]
    assert ("hooklatch-admin", "monitor") in peers
    assert ("hooklatch-admin", "http") not in peers
    assert peers["hooklatch-effect-access", "http"] == [{"podSelector": {"matchLabels": {"app": "shop"}}}]


def test_long_and_odd_names_stay_valid_and_distinct():
    effects = {name: EXTERNAL for name in ("A_" + "x" * 37 + "1", "A_" + "x" * 37 + "2", "_odd_")}
    objects = render(sample("trial"), values={"effects": effects}, release="r" * 53)
    assert all(re.fullmatch("[a-z][a-z0-9-]{0,50}[a-z0-9]", name) for _, name in objects)
    assert sum(kind == "Deployment" for kind, _ in objects) == 3 + 3 + 3 + 4


def test_a_trial_with_sources_of_its_own_has_no_sample():
    source = {"provider": "github", "secrets": [{"env": "SECRET"}]}
    values = {"config": {"sources": {"code": source}}, "effects": {"news": {"config": {"kind": "email"}}}}
    rendered = config(render(sample("trial"), values=values))
    assert rendered["sources"] == {"code": source}
    smtp = {"url": "smtp://hooklatch-trial-mailpit:1025?tls=none"}
    assert rendered["effects"] == {"news": {"kind": "email", "smtp": smtp}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("replicas=2", "'replicas' not allowed"),
        ("ingress.replica=2", "'replica' not allowed"),
        ("effects.mail.autoscaling.max=2", "'max' not allowed"),
        ("effects.new.replicas=1", "Set effects.new.config.kind"),
        ("effects.new.config.kind=external", "missing property 'image'"),
        ("effects.mail.image.repository=other", "missing property 'tag'"),
        ("effects.access.config.listen=0.0.0.0:9090", "/effects/access/config/listen"),
        ("config.sources.billing.secrets={whsec_plain}", "/config/sources/billing/secrets/0"),
        ("config.database.url=postgres://db/shop", "/config/database/url"),
        ("config.stream.url=nats://user:password@nats", "stream.url has a password"),
        ("secrets.database=null", "Set secrets.database"),
        ("ingress.autoscaling.by=backlog", "ingress has no backlog"),
        ("ingress.replicas=7", "from 1 to maxReplicas"),
        ("inbox.autoscaling.by=backlog", "needs monitoring.prometheusUrl"),
        ("expose.ingress.host=", "Set expose.ingress.host"),
        ("expose.httpRoute.enabled=true", "Set expose.httpRoute.parentRefs"),
    ],
)
def test_a_mistake_is_refused_by_name(change, message):
    result = run(TOOLS / "helm", "template", CHART, sample("production"), f"--set={change}", check=False)
    assert result.returncode != 0
    assert message in result.stdout


def test_no_values_at_all_point_to_the_trial():
    result = run(TOOLS / "helm", "template", CHART, check=False)
    assert result.returncode != 0
    assert "--set trial.enabled=true" in result.stdout
