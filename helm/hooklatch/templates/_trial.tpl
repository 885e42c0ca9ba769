{{/* (list $ VALUES): points VALUES at the trial's servers and Secrets, wherever they name no other. */}}
{{- define "hooklatch.addTrial" -}}
{{- $root := first . -}}
{{- $values := last . -}}
{{- $config := $values.config -}}
{{- $name := dict -}}
{{- range list "nats" "mailpit" "jaeger" "database" "admin" "webhook" "access" -}}
  {{- $_ := set $name . (include "hooklatch.name" (list $root (print "trial-" .))) -}}
{{- end -}}

{{- if not $config.sources -}}
  {{- $sample := $root.Files.Get "files/trial/sample.yaml" | fromYaml -}}
  {{- $_ := set $sample.effects.access "secrets" (list $name.access) -}}
  {{- $_ := set $config "sources" $sample.sources -}}
  {{- $_ := set $values "effects" (mergeOverwrite $sample.effects $values.effects) -}}
  {{- $_ := set $values.ingress "secrets" (prepend $values.ingress.secrets $name.webhook) -}}
  {{- $_ := set $values.trial "hasSample" true -}}
{{- end -}}
{{- range $values.effects -}}
  {{- if eq (dig "config" "kind" "" .) "email" -}}
    {{- if not (or .config.resend (dig "smtp" "url" "" .config)) -}}
      {{- $_ := merge .config (dict "smtp" (dict "url" (printf "smtp://%s:1025?tls=none" $name.mailpit))) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $_ := merge $config (dict
    "environment" "trial"
    "stream" (dict "url" (printf "nats://%s:4222" $name.nats) "max_size" "1 GiB" "syncs" true)
    "telemetry" (dict "otlp_url" (printf "http://%s:4318" $name.jaeger))
    "admin" (dict "trace_url" "http://127.0.0.1:16686")) -}}
{{- $_ := set $values.secrets "database" (prepend $values.secrets.database $name.database) -}}
{{- $_ := set $values.admin "secrets" (prepend $values.admin.secrets $name.admin) -}}
{{- end -}}

{{/* $: the trial's servers, each as what "hooklatch.pod" takes. */}}
{{- define "hooklatch.trialServers" -}}
nats:
  args: [--config, /etc/hooklatch/nats.conf]
  ports: {nats: 4222}
  scratch: [/data]
postgres:
  args: [postgres]
  ports: {postgres: 5432}
  scratch: [/data, /var/run/postgresql]
  secrets: [{{ include "hooklatch.name" (list . "trial-database") }}]
  env:
    - {name: POSTGRES_DB, value: hooklatch}
    - {name: PGDATA, value: /data/postgres}
  # The image's own user: initdb needs one that has a name.
  podSecurityContext: {runAsUser: 70, runAsGroup: 70, fsGroup: 70}
mailpit:
  args: [--listen, "0.0.0.0:8025", --smtp, "0.0.0.0:1025", --disable-version-check, --smtp-disable-rdns]
  ports: {smtp: 1025, web: 8025}
jaeger:
  args: [--config, /etc/hooklatch/jaeger.yaml]
  ports: {otlp: 4318, web: 16686}
{{- end -}}
