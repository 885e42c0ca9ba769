{{- $values := include "hooklatch.values" . | fromJson }}
{{- $monitors := list }}
{{- range include "hooklatch.services" . | fromJsonArray }}
  {{- if .replicas }}
    {{- $monitors = append $monitors (printf "%s:%v" (include "hooklatch.name" (list $ .component)) .ports.monitor) }}
  {{- end }}
{{- end }}
{{- $env := list
    (dict "name" "MONITORS" "value" (join " " $monitors))
    (dict "name" "SOURCES" "value" ($values.config.sources | default dict | keys | sortAlpha | join " "))
    (dict "name" "INGRESS" "value" (print (include "hooklatch.name" (list . "ingress")) ":8080")) }}
{{- $secrets := list }}
{{- if $values.trial.hasSample }}
  {{- $env = append $env (dict "name" "MAILBOX" "value" (print (include "hooklatch.name" (list . "trial-mailpit")) ":8025")) }}
  {{- $secrets = $values.ingress.secrets }}
{{- end }}
{{- /* Kubernetes would turn `$$` into `$`, and expand `$(NAME)`. */}}
{{- $script := .Files.Get "files/test.sh" | replace "$" "$$" }}
{{- $pod := mergeOverwrite $values.defaults (dict "component" "test" "image" $values.image "configMap" "ingress"
    "restartPolicy" "Never" "command" (list "bash" "-c") "args" (list $script) "env" $env "secrets" $secrets) }}
{{- $template := include "hooklatch.pod" (list . $pod) | fromYaml }}
{{- $metadata := include "hooklatch.metadata" (list . "test") | fromYaml }}
apiVersion: v1
kind: Pod
metadata:
  {{- toYaml (merge $metadata $template.metadata (dict "annotations" (dict "helm.sh/hook" "test"))) | nindent 2 }}
spec:
  {{- toYaml $template.spec | nindent 2 }}
