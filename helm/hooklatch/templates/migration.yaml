{{- $values := include "hooklatch.values" . | fromJson }}
{{- $pod := mergeOverwrite (deepCopy $values.defaults) $values.migration
    (dict "component" "migrate" "configMap" "migrate" "restartPolicy" "Never" "args" (list "migrate")) }}

{{- /* hooklatch's own migration, which reaches every ledger as admin does, and then each external effect's. */}}
{{- $steps := list }}
{{- range include "hooklatch.services" . | fromJsonArray }}
  {{- $step := set (deepCopy $pod) "secrets" (concat (.shared | default list) $values.migration.secrets | default list) }}
  {{- if eq .component "admin" }}
    {{- $steps = prepend $steps (set $step "image" $values.image) }}
  {{- else if and .effect (eq (get $values.effects .effect).config.kind "external") }}
    {{- $steps = append $steps (mergeOverwrite $step (pick . "component" "image") (dict "args" (list "migrate" "--effect" .effect))) }}
  {{- end }}
{{- end }}
{{- $_ := set $pod "steps" $steps }}

{{- /* It runs before anything changes, so a configuration that it refuses leaves the running pods as they are. */}}
{{- $hooks := ternary "pre-upgrade,pre-rollback" "pre-install,pre-upgrade,pre-rollback" $values.trial.enabled }}
---
# The services' ConfigMap is still absent, or the old one, when the hook runs.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "hooklatch.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- include "hooklatch.files" (list $values.config $values.files) | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hooklatch.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 1
  # Its log has advice on the broker's durability, so it stays for a day.
  ttlSecondsAfterFinished: 86400
  template:
    {{- include "hooklatch.pod" (list . $pod) | nindent 4 }}

{{- if and $values.trial.enabled .Release.IsInstall }}
---
# A trial's first migration can be no hook. Before the install its servers do not exist, and with --wait a later hook
# would wait for pods that wait for it. So it starts with them, and tries until they answer.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hooklatch.metadata" (list . "migrate-first") | nindent 2 }}
spec:
  backoffLimit: 20
  template:
    {{- include "hooklatch.pod" (list . (mergeOverwrite $pod (dict "configMap" "config" "restartPolicy" "OnFailure"))) | nindent 4 }}
{{- end }}
