# Prometheus loads this file as it is, if hooklatch is scraped as the job `hooklatch`. The chart narrows it to a release.
# Every replica of a consumer reports the same gauges, hence `max`.
groups:
  - name: hooklatch
    rules:
      # A counter is born with its first count, which increase() alone would miss.
      - record: reason:hooklatch_requests_refused:increase10m
        expr: |
          sum by (namespace, job, source, reason) (
            (hooklatch_requests_refused_total{job="hooklatch"} unless hooklatch_requests_refused_total{job="hooklatch"} offset 10m)
            or increase(hooklatch_requests_refused_total{job="hooklatch"}[10m])
          )

      # Anyone can post to ingress, so a few failures among many good deliveries are let pass.
      - alert: HooklatchSignaturesFail
        expr: |
          sum by (namespace, job, source) (reason:hooklatch_requests_refused:increase10m{job="hooklatch", reason=~"signature_.+"}) > 0
          unless
          sum by (namespace, job, source) (reason:hooklatch_requests_refused:increase10m{job="hooklatch", reason=~"signature_.+"}) * 10
            < sum by (namespace, job, source) (increase(hooklatch_deliveries_accepted_total{job="hooklatch"}[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Deliveries to {{ $labels.source }} fail their signature check."
          runbook_url: docs/operations.md#deliveries-get-401

      - alert: HooklatchRefusesDeliveries
        expr: |
          sum by (namespace, job, reason) (
            reason:hooklatch_requests_refused:increase10m{job="hooklatch", reason=~"overloaded|stream_unavailable"}
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: "Ingress answers 503 ({{ $labels.reason }}), and not every sender retries."
          runbook_url: docs/operations.md#deliveries-get-503

      - alert: HooklatchConsumerLags
        expr: max by (namespace, job, consumer) (hooklatch_backlog_age_seconds{job="hooklatch"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} is more than 15 minutes behind."
          runbook_url: docs/operations.md#a-consumer-lags

      - alert: HooklatchLagNearsRetention
        expr: |
          max by (namespace, job, consumer) (hooklatch_backlog_age_seconds{job="hooklatch"})
            > max by (namespace, job, consumer) (hooklatch_stream_retention_seconds{job="hooklatch"} > 0) / 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Events that {{ $labels.consumer }} has not read are past half the stream's retention."
          runbook_url: docs/operations.md#a-consumer-lags

      # A consumer reports its own lag, so one that is down raises neither alert above.
      - alert: HooklatchProcessIsDown
        expr: up{job="hooklatch"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} does not answer."
          runbook_url: docs/operations.md#a-consumer-lags

      - alert: HooklatchGap
        expr: max by (namespace, job, consumer) (hooklatch_gaps{job="hooklatch"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "The stream lost events before {{ $labels.consumer }} read them."
          runbook_url: docs/operations.md#there-is-a-gap

      - alert: HooklatchLedgerWasRestored
        expr: max by (namespace, job, consumer) (hooklatch_restores{job="hooklatch"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "The ledger of {{ $labels.consumer }} was restored, and nobody has acknowledged that."
          runbook_url: docs/operations.md#a-ledger-was-restored

      - alert: HooklatchEffectIsPaused
        expr: max by (namespace, job, effect) (hooklatch_effect_paused{job="hooklatch"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.effect }} is paused."
          runbook_url: docs/operations.md#an-effect-is-paused

      - alert: HooklatchActionIsUnknown
        expr: max by (namespace, job, effect) (hooklatch_actions{job="hooklatch", state="unknown"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Actions of {{ $labels.effect }} may or may not have happened."
          runbook_url: docs/operations.md#an-action-is-unknown

      # A newer event often settles it.
      - alert: HooklatchActionIsHeld
        expr: max by (namespace, job, effect) (hooklatch_actions{job="hooklatch", state="held"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Actions of {{ $labels.effect }} wait for a decision."
          runbook_url: docs/operations.md#an-action-is-held

      - alert: HooklatchActionIsDead
        expr: max by (namespace, job, effect) (hooklatch_actions{job="hooklatch", state="dead"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "Actions of {{ $labels.effect }} have failed for good."
          runbook_url: docs/operations.md#an-action-is-dead

      - alert: HooklatchDeliveryIsQuarantined
        expr: max by (namespace, job) (hooklatch_quarantine_open{job="hooklatch"}) > 0
        labels: {severity: warning}
        annotations:
          summary: Signed deliveries are in quarantine.
          runbook_url: docs/operations.md#a-delivery-is-quarantined

      - alert: HooklatchSourceIsSilent
        expr: max by (namespace, job, source) (hooklatch_source_silent{job="hooklatch"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} has sent nothing for longer than its silent_after."
          runbook_url: docs/operations.md#a-source-is-silent

      - alert: HooklatchFetchFails
        expr: max by (namespace, job, source) (hooklatch_fetch_failing{job="hooklatch"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The fetcher cannot read {{ $labels.source }}."
          runbook_url: docs/operations.md#a-fetch-fails

      - alert: HooklatchPruningFails
        expr: max by (namespace, job, consumer) (hooklatch_pruning_failing{job="hooklatch"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer }} cannot remove its expired history."
          runbook_url: docs/operations.md#pruning-fails

      - alert: HooklatchErasureIsOverdue
        expr: max by (namespace, job, effect) (hooklatch_erasures_overdue{job="hooklatch"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.effect }} has not carried out an erasure."
          runbook_url: docs/operations.md#an-erasure-is-overdue
