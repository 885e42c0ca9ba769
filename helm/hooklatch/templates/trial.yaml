{{- if .Values.trial.enabled }}
{{- range $secret, $key := dict "database" "POSTGRES_PASSWORD" "admin" "ADMIN_TOKEN" "webhook" "WEBHOOK_SECRET" "access" "ACCESS_TOKEN" }}
{{- $id := list $ (print "trial-" $secret) }}
{{- /* Random at first, and kept through upgrades. */}}
{{- $value := lookup "v1" "Secret" $.Release.Namespace (include "hooklatch.name" $id) | dig "data" $key "" | b64dec | default (randAlphaNum 32) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
data:
  {{ $key }}: {{ b64enc $value }}
  {{- if eq $secret "database" }}
  DATABASE_URL: {{ printf "postgres://postgres:%s@%s:5432/hooklatch" $value (include "hooklatch.name" (list $ "trial-postgres")) | b64enc }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hooklatch.metadata" (list . "trial") | nindent 2 }}
data:
  {{- (.Files.Glob "files/trial/{nats.conf,jaeger.yaml}").AsConfig | nindent 2 }}

{{- range $name, $server := include "hooklatch.trialServers" . | fromYaml }}
{{- /* Few of the defaults apply: a change to a server's pod would wipe its data. */}}
{{- $pod := deepCopy (pick $.Values.defaults "podSecurityContext" "nodeSelector" "tolerations") }}
{{- $_ := mergeOverwrite $pod (dict "component" (print "trial-" $name) "image" (get $.Values.trial.images $name)
    "configMap" "trial" "secrets" list "podLabels" dict "replicas" 1 "autoscaling" (dict "by" "none")
    "strategy" (dict "type" "Recreate")
    "resources" (dict "requests" (dict "cpu" "50m" "memory" "128Mi") "limits" (dict "memory" "1Gi"))) $server }}
---
{{ include "hooklatch.deployment" (list $ $pod) }}
{{- end }}
{{- end }}
