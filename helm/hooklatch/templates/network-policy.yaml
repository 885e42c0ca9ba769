{{- if .Values.networkPolicy.enabled }}
{{- $test := dict "podSelector" (dict "matchLabels" (include "hooklatch.selector" (list . "test") | fromYaml)) }}
{{- range include "hooklatch.services" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hooklatch.metadata" (list $ .component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "hooklatch.selector" (list $ .component) | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  {{- /* A rule without `from` admits everyone. */}}
  ingress:
    - ports: [{port: monitor}]
      from: {{ toJson (append $.Values.networkPolicy.monitorFrom $test) }}
    {{- if eq .component "ingress" }}
    - ports: [{port: http}]
      {{- with .allowFrom }}
      from: {{ toJson (append . $test) }}
      {{- end }}
    {{- else if and .ports.http .allowFrom }}
    - ports: [{port: http}]
      from: {{ toJson .allowFrom }}
    {{- end }}
  {{- with .egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if .Values.trial.enabled }}
{{- range $name, $_ := include "hooklatch.trialServers" . | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hooklatch.metadata" (list $ (print "trial-" $name)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "hooklatch.selector" (list $ (print "trial-" $name)) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "hooklatch.release" $ | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}
