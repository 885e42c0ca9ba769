{{/* (list $ COMPONENT): an object's name. 52 characters leave room for what KEDA and Jobs add. */}}
{{- define "hooklatch.name" -}}
{{- $release := (first .).Release.Name -}}
{{- $name := printf "%s-%s" (ternary $release (print $release "-hooklatch") (contains "hooklatch" $release)) (last .) -}}
{{- if gt (len $name) 52 -}}
{{- $name = printf "%s-%s" (trunc 43 $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name | replace "." "-" -}}
{{- end -}}

{{/* $: selects every pod of the release. */}}
{{- define "hooklatch.release" -}}
app.kubernetes.io/name: hooklatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* (list $ COMPONENT) */}}
{{- define "hooklatch.selector" -}}
{{ include "hooklatch.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* (list $ COMPONENT). It ends inside `labels`, so a caller can add more. */}}
{{- define "hooklatch.metadata" -}}
{{- $root := first . -}}
name: {{ include "hooklatch.name" . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "hooklatch.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* $: the PromQL labels of this release's series, as the ServiceMonitor sets them. */}}
{{- define "hooklatch.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ .Release.Name }}"
{{- end -}}
