{{/* $: the values as JSON, with the defaults and what a trial adds filled in. `config` is then the whole file. */}}
{{- define "hooklatch.values" -}}
{{- $values := deepCopy .Values.AsMap -}}
{{- $config := $values.config -}}
{{- if $values.trial.enabled -}}
  {{- include "hooklatch.addTrial" (list . $values) -}}
{{- else if not $config.sources -}}
  {{- fail "Set config.sources, or try hooklatch with --set trial.enabled=true." -}}
{{- end -}}

{{- $defaults := .Files.Get "files/defaults.yaml" | fromYaml -}}
{{- $_ := set $config "environment" ($config.environment | default $defaults.environment) -}}
{{- range list
    (list "stream" "url" $values.secrets.stream "secrets.stream" "STREAM_URL")
    (list "database" "url" $values.secrets.database "secrets.database" "DATABASE_URL")
    (list "admin" "tokens" $values.admin.secrets "admin.secrets" "ADMIN_TOKEN") -}}
  {{- $table := index . 0 -}}
  {{- $key := index . 1 -}}
  {{- if not (dig $table $key "" $config) -}}
    {{- if not (index . 2) -}}
      {{- fail (printf "Set %s to a Secret with the key %s, or set config.%s.%s." (index . 3) (index . 4) $table $key) -}}
    {{- end -}}
    {{- $_ := mergeOverwrite $config (pick $defaults $table) -}}
  {{- end -}}
{{- end -}}

{{- $_ := mergeOverwrite $config (dict "ingress" (dict "listen" "0.0.0.0:8080") "admin" (dict "listen" "0.0.0.0:8081")) -}}
{{- range $name, $effect := $values.effects -}}
  {{- /* Not left to the schema, so that values can adjust an effect of the trial's sample. */ -}}
  {{- if not (dig "config" "kind" "" $effect) -}}
    {{- fail (printf "Set effects.%s.config.kind." $name) -}}
  {{- end -}}
  {{- with $effect.config.listen -}}
    {{- $_ := set $effect.config "listen" (print "0.0.0.0:" (splitList ":" . | last)) -}}
  {{- end -}}
  {{- $_ := mergeOverwrite $config (dict "effects" (dict $name $effect.config)) -}}
{{- end -}}
{{- toJson $values -}}
{{- end -}}

{{/* (list CONFIG FILES): a ConfigMap's data. Not through `tpl`: the braces in it are hooklatch's. */}}
{{- define "hooklatch.files" -}}
{{- $toml := include "hooklatch.tomlLines" (list "" (first .)) -}}
{{- toYaml (merge (dict "hooklatch.toml" $toml) (last .)) -}}
{{- end -}}

{{/* (list PREFIX TABLE): a dotted key per line. Helm's toToml would write 3 as 3.0, which hooklatch refuses. */}}
{{- define "hooklatch.tomlLines" -}}
{{- $prefix := first . -}}
{{- range $key, $value := last . -}}
  {{- $path := print $prefix (include "hooklatch.tomlKey" $key) -}}
  {{- if and (kindIs "map" $value) $value -}}
    {{- include "hooklatch.tomlLines" (list (print $path ".") $value) -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- if and (kindIs "string" $value) (regexMatch "^[a-z+]+://[^/@\\s]*:[^/@\\s]+@" $value) -}}
      {{- fail (printf "%s has a password, and would go into a ConfigMap. Put it in a Secret, and write {env: NAME}." $path) -}}
    {{- end -}}
    {{- printf "%s = %s\n" $path (include "hooklatch.tomlValue" $value) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "hooklatch.tomlKey" -}}
{{- ternary . (toRawJson .) (regexMatch "^[A-Za-z0-9_-]+$" .) -}}
{{- end -}}

{{/* JSON's strings, numbers and booleans are also TOML's. */}}
{{- define "hooklatch.tomlValue" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $parts = append $parts (printf "%s = %s" (include "hooklatch.tomlKey" $key) (include "hooklatch.tomlValue" $value)) -}}
    {{- end -}}
  {{- end -}}
  {{- printf "{ %s }" (join ", " $parts) -}}
{{- else if kindIs "slice" . -}}
  {{- range . -}}
    {{- $parts = append $parts (include "hooklatch.tomlValue" .) -}}
  {{- end -}}
  {{- printf "[%s]" (join ", " $parts) -}}
{{- else -}}
  {{- toRawJson . -}}
{{- end -}}
{{- end -}}
