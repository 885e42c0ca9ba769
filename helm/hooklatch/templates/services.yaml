{{- $configMaps := include "hooklatch.configMaps" . | fromYaml }}
{{- range $name, $data := $configMaps }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hooklatch.metadata" (list $ $name) | nindent 2 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}

{{- range include "hooklatch.services" . | fromJsonArray }}
{{- $_ := set .podAnnotations "checksum/config" (get $configMaps .configMap | toJson | sha256sum) }}
---
{{ include "hooklatch.deployment" (list $ .) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "hooklatch.metadata" (list $ .component) | nindent 2 }}
spec:
  maxUnavailable: 1
  # While the database is down no consumer is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hooklatch.selector" (list $ .component) | nindent 6 }}
{{- end }}
