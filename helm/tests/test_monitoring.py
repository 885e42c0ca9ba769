"""The alert rules, the dashboard's queries and KEDA's, under promtool."""

import json
import re

import pytest
import yaml
from support import CHART, ROOT, TOOLS, render, run, sample

RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
ALERTS = {rule["alert"]: rule for rule in RULES["groups"][0]["rules"] if "alert" in rule}
REFUSED = 'hooklatch_requests_refused_total{source="billing", reason="%s"}'
ACCEPTED = 'hooklatch_deliveries_accepted_total{source="billing"}'
AGE = 'hooklatch_backlog_age_seconds{consumer="inbox"}'
RETENTION = 'hooklatch_stream_retention_seconds{consumer="inbox"}'
ACTIONS = 'hooklatch_actions{effect="mail", state="%s"}'
PAUSED = 'hooklatch_effect_paused{effect="mail"}'

# Series with a value a minute, in promtool's notation, and the alerts that fire after 30 minutes.
CASES = {
    "all is well": ({ACCEPTED: "0+9x30", AGE: "2x30", RETENTION: "604800x30", ACTIONS % "dead": "0x30"}, []),
    "every signature fails": ({REFUSED % "signature_mismatch": "0+1x30"}, ["SignaturesFail"]),
    "the first signature fails": ({REFUSED % "signature_stale": "_x23 1x7"}, ["SignaturesFail"]),
    "a few fail among many": ({REFUSED % "signature_missing": "0+1x30", ACCEPTED: "0+50x30"}, []),
    "signatures failed long ago": ({REFUSED % "signature_mismatch": "5x30"}, []),
    "scanners": ({REFUSED % "unknown_source": "0+9x30", REFUSED % "wrong_method": "0+9x30"}, []),
    "the broker is down": ({REFUSED % "stream_unavailable": "0+1x30"}, ["RefusesDeliveries"]),
    "the first 503": ({REFUSED % "overloaded": "_x28 1x2"}, ["RefusesDeliveries"]),
    "503s long ago": ({REFUSED % "overloaded": "_x5 3x25"}, []),
    "an hour behind": ({AGE: "3600x30", RETENTION: "604800x30"}, ["ConsumerLags"]),
    "four days behind": ({AGE: "345600x30", RETENTION: "604800x30"}, ["ConsumerLags", "LagNearsRetention"]),
    "no retention": ({AGE: "60x30", RETENTION: "0x30"}, []),
    "down": ({"up{}": "1x10 0x20"}, ["ProcessIsDown"] * 2),
    "restarting": ({"up{}": "1x27 0x2"}, []),
    "a gap": ({'hooklatch_gaps{consumer="inbox"}': "0x28 1x1"}, ["Gap"]),
    "paused": ({PAUSED: "1x30"}, ["EffectIsPaused"]),
    "paused briefly": ({PAUSED: "0x25 1x4"}, []),
    "unknown": ({ACTIONS % "unknown": "1x30"}, ["ActionIsUnknown"]),
    "held": ({ACTIONS % "held": "1x30"}, ["ActionIsHeld"]),
    "dead": ({ACTIONS % "dead": "1x30"}, ["ActionIsDead"]),
    "pending": ({ACTIONS % "pending": "50x30"}, []),
    "silent": ({'hooklatch_source_silent{source="billing"}': "0x28 1x1"}, ["SourceIsSilent"]),
    "a fetch fails": ({'hooklatch_fetch_failing{source="billing"}': "1x30"}, ["FetchFails"]),
    "restored": ({'hooklatch_restores{consumer="inbox"}': "0x28 1x1"}, ["LedgerWasRestored"]),
    "pruning fails": ({'hooklatch_pruning_failing{consumer="inbox"}': "1x30"}, ["PruningFails"]),
    "an erasure is overdue": ({'hooklatch_erasures_overdue{effect="mail"}': "1x30"}, ["ErasureIsOverdue"]),
    "quarantine": ({"hooklatch_quarantine_open{}": "1x30"}, ["DeliveryIsQuarantined"]),
}


def promtool_test(folder, rules, series, expression, expected):
    """Evaluates the expression after 30 minutes, with two replicas reporting each series."""
    inputs = [
        {"series": name.replace("{", f'{{namespace="default", job="hooklatch", pod="{pod}", '), "values": values}
        for name, values in series.items()
        for pod in "ab"
    ]
    check = {"expr": expression, "eval_time": "30m", "exp_samples": expected}
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    assert "SUCCESS" in run(TOOLS / "promtool", "test", "rules", folder / "test.yaml").stdout


def assert_firing(folder, rules, series, alerts):
    expected = [{"labels": f'{{alertname="Hooklatch{name}"}}', "value": alerts.count(name)} for name in set(alerts)]
    promtool_test(folder, rules, series, 'count by (alertname) (ALERTS{alertstate="firing"})', expected)


@pytest.mark.parametrize("case", CASES)
def test_alerts(case, tmp_path):
    assert_firing(tmp_path, RULES, *CASES[case])


def test_every_alert_has_a_case():
    assert {f"Hooklatch{name}" for _, names in CASES.values() for name in names} == set(ALERTS)


def test_every_alert_points_at_its_runbook_entry():
    headings = re.findall(r"^#+ (.*)", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    entries = {"docs/operations.md#" + re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}
    assert {alert["annotations"]["runbook_url"] for alert in ALERTS.values()} <= entries


@pytest.mark.parametrize(("namespace", "alerts"), [("default", ["ActionIsDead"]), ("other", [])])
def test_a_release_alerts_only_on_its_own_series(namespace, alerts, tmp_path):
    objects = render(sample("production"), f"--namespace={namespace}", "--set=monitoring.runbookUrl=https://wiki/ops")
    rules = objects["PrometheusRule", "hooklatch-alerts"]["spec"]
    assert_firing(tmp_path, rules, CASES["dead"][0], alerts)
    assert json.dumps(rules).count("https://wiki/ops#") == len(ALERTS)


@pytest.mark.parametrize(("paused", "backlog"), [(0, 307), (1, 7)])
def test_keda_counts_pending_actions_unless_the_effect_is_paused(paused, backlog, tmp_path):
    scaling = {"monitoring": {"prometheusUrl": "http://p"}, "effects": {"mail": {"autoscaling": {"by": "backlog"}}}}
    (trigger,) = render(sample("trial"), values=scaling)["ScaledObject", "hooklatch-effect-mail"]["spec"]["triggers"]
    lag = 'hooklatch_lag_messages{consumer="effect-mail"}'
    series = {lag: "7x30", ACTIONS % "pending": "300x30", ACTIONS % "dead": "9x30", PAUSED: f"{paused}x30"}
    promtool_test(tmp_path, RULES, series, trigger["metadata"]["query"], [{"labels": "{}", "value": backlog}])


def test_the_dashboard_has_valid_queries(tmp_path):
    dashboard = json.loads(render(sample("production"))["ConfigMap", "hooklatch-dashboard"]["data"]["hooklatch.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "5m")} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run(TOOLS / "promtool", "check", "rules", tmp_path / "rules.yaml").stdout
