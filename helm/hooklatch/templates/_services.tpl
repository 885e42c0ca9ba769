{{/*
$: hooklatch's services, as a JSON list of what "hooklatch.pod" takes. This is the one place that says who gets which
Secret and which part of the configuration.
*/}}
{{- define "hooklatch.services" -}}
{{- $values := include "hooklatch.values" . | fromJson -}}
{{- $stream := $values.secrets.stream -}}
{{- $everyLedger := $values.secrets.database -}}
{{- $services := list -}}

{{- range $name, $effect := $values.effects -}}
  {{- $ledger := $effect.databaseSecrets | default list -}}
  {{- $everyLedger = concat $everyLedger $ledger -}}
  {{- if not (dig "database" "url" "" $effect.config) -}}
    {{- $ledger = concat $values.secrets.database $ledger -}}
  {{- end -}}
  {{- $service := dict "component" (print "effect-" $name | lower | replace "_" "-" | trimAll "-") "own" $effect
      "effect" $name "consumer" (print "effect-" $name) "shared" (concat $stream $ledger) "args" (list "serve" "effect" $name) -}}
  {{- if eq $effect.config.kind "external" -}}
    {{- $_ := set $service "args" (list "serve" "--effect" $name) -}}
  {{- end -}}
  {{- with $effect.config.listen -}}
    {{- $_ := set $service "ports" (dict "http" (splitList ":" . | last | int)) -}}
  {{- end -}}
  {{- $services = append $services $service -}}
{{- end -}}

{{- $services = concat (list
    (dict "component" "ingress" "own" $values.ingress "args" (list "serve" "ingress") "ports" (dict "http" 8080)
      "shared" $stream "configMap" "ingress")
    (dict "component" "inbox" "own" $values.inbox "args" (list "serve" "inbox") "consumer" "inbox"
      "shared" (concat $stream $values.secrets.database))
    (dict "component" "admin" "own" $values.admin "args" (list "serve" "admin") "ports" (dict "http" 8081)
      "shared" (concat $stream $everyLedger))
  ) $services -}}

{{- if $values.fetcher.replicas -}}
  {{- $services = append $services (dict "component" "fetcher" "own" $values.fetcher "args" (list "serve" "fetcher")
      "shared" (concat $stream $values.secrets.database)) -}}
{{- end -}}

{{- $all := list -}}
{{- range $services -}}
  {{- $base := dict "ports" (dict "monitor" 9090) "configMap" "config" "image" (.own.image | default $values.image) -}}
  {{- $service := mergeOverwrite $base (deepCopy $values.defaults) (omit .own "config" "image") (omit . "own") -}}
  {{- $_ := set $service "secrets" (concat .shared (.own.secrets | default list) | default list) -}}
  {{- $all = append $all $service -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{/*
$: the data of the services' ConfigMaps. Ingress faces the internet, so it is told nothing of ledgers and destinations;
nor does it then restart for a changed rule.
*/}}
{{- define "hooklatch.configMaps" -}}
{{- $values := include "hooklatch.values" . | fromJson -}}
config:
  {{- include "hooklatch.files" (list $values.config $values.files) | nindent 2 }}
ingress:
  {{- include "hooklatch.files" (list (omit $values.config "effects" "database" "admin") $values.files) | nindent 2 }}
{{- end -}}
