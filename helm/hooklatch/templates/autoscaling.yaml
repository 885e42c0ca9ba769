{{- range include "hooklatch.services" . | fromJsonArray }}
{{- $id := list $ .component }}
{{- if and (ne .autoscaling.by "none") (or (lt (int .replicas) 1) (gt (int .replicas) (int .autoscaling.maxReplicas))) }}
  {{- /* At none, no pod would report the backlog. */}}
  {{- fail (printf "%s: with autoscaling, replicas must be from 1 to maxReplicas." .component) }}
{{- end }}

{{- if eq .autoscaling.by "cpu" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "hooklatch.name" $id }}}
  minReplicas: {{ .replicas }}
  maxReplicas: {{ .autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .autoscaling.cpuPercent }}}

{{- else if eq .autoscaling.by "backlog" }}
{{- if not .consumer }}
  {{- fail (printf "%s has no backlog. Set its autoscaling.by to cpu or none." .component) }}
{{- end }}
{{- $series := include "hooklatch.series" $ }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "hooklatch.name" $id }}}
  minReplicaCount: {{ .replicas }}
  maxReplicaCount: {{ .autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "Scaling by backlog needs monitoring.prometheusUrl." $.Values.monitoring.prometheusUrl | quote }}
        threshold: {{ int .autoscaling.backlogPerReplica | quote }}
        {{- /* A slow destination's backlog is in the ledger, not the stream. More pods do not help a paused one. */}}
        query: >-
          max(hooklatch_lag_messages{ {{- $series }}, consumer="{{ .consumer }}"})
          {{- with .effect }}
          + (max(hooklatch_actions{ {{- $series }}, effect="{{ . }}", state="pending"})
          unless max(hooklatch_effect_paused{ {{- $series }}, effect="{{ . }}"}) > 0 or vector(0))
          {{- end }}
{{- end }}
{{- end }}
