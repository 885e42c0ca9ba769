{{- with .Values.monitoring }}
{{- if .serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "hooklatch.metadata" (list $ "metrics") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # The alerts and KEDA find the release's series by this.
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels:
      {{- include "hooklatch.release" $ | nindent 6 }}
  endpoints:
    - {port: monitor, interval: 30s}
{{- end }}

{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "hooklatch.metadata" (list $ "alerts") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace "job=\"hooklatch\"" (include "hooklatch.series" $)
      | replace "docs/operations.md" .runbookUrl | fromYaml | toYaml | nindent 2 }}
{{- end }}

{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hooklatch.metadata" (list $ "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  hooklatch.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
