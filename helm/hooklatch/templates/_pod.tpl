{{/*
(list $ POD): the one pod template, for the services, the migration, the test and a trial's servers.

POD has the keys of `defaults` in values.yaml, and: component, image, args, secrets and configMap; optionally command,
ports, scratch (writable paths), restartPolicy, and steps (containers that run in order, in place of its own).
*/}}
{{- define "hooklatch.pod" -}}
{{- $root := first . -}}
{{- $pod := last . -}}
{{- $selector := include "hooklatch.selector" (list $root $pod.component) | fromYaml -}}
{{- $containers := $pod.steps | default (list $pod) -}}
{{- $secrets := list -}}
{{- range $containers }}{{ $secrets = concat $secrets .secrets }}{{ end -}}
metadata:
  labels:
    {{- toYaml (merge (dict) $selector $pod.podLabels) | nindent 4 }}
  {{- with $pod.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  restartPolicy: {{ $pod.restartPolicy | default "Always" }}
  automountServiceAccountToken: false
  # They would add variables that start with HOOKLATCH_.
  enableServiceLinks: false
  # 5 seconds of preStop, 25 of draining, and a margin.
  terminationGracePeriodSeconds: 40
  securityContext:
    {{- toYaml (merge (dict "runAsNonRoot" true) $pod.podSecurityContext (dict "seccompProfile" (dict "type" "RuntimeDefault"))) | nindent 4 }}
  {{- with $root.Values.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $key, $value := pick $pod "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- if $pod.ports }}
  topologySpreadConstraints:
    {{- range $pod.topologySpreadConstraints }}
    - {{ toJson (merge (dict) . (dict "labelSelector" (dict "matchLabels" $selector))) }}
    {{- else }}
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {{ toJson $selector }}}
    {{- end }}
    {{- end }}
  {{- end }}
  {{- with initial $containers }}
  initContainers:
    {{- range . }}
    {{- include "hooklatch.container" (list $root .) | nindent 4 }}
    {{- end }}
  {{- end }}
  containers:
    {{- include "hooklatch.container" (list $root (last $containers)) | nindent 4 }}
  volumes:
    - name: config
      configMap:
        name: {{ include "hooklatch.name" (list $root $pod.configMap) }}
    {{- range uniq $secrets }}
    - name: secret-{{ sha256sum . | trunc 8 }}
      secret:
        secretName: {{ quote . }}
    {{- end }}
    {{- range $index, $_ := prepend ($pod.scratch | default list) "/tmp" }}
    - name: scratch-{{ $index }}
      emptyDir: {}
    {{- end }}
{{- end -}}

{{- define "hooklatch.container" -}}
{{- $root := first . -}}
{{- with last . -}}
{{- $ports := .ports | default dict -}}
- name: {{ .component }}
  {{- with .image }}
  image: {{ print .repository (empty .digest | ternary (print ":" (.tag | default $root.Chart.AppVersion)) (print "@" .digest)) | quote }}
  imagePullPolicy: {{ .pullPolicy | default "IfNotPresent" }}
  {{- end }}
  {{- with .command }}
  command: {{ toJson . }}
  {{- end }}
  args: {{ toJson .args }}
  env:
    - {name: HOOKLATCH_CONFIG, value: /etc/hooklatch/hooklatch.toml}
    {{- with $ports.monitor }}
    - {name: HOOKLATCH_MONITOR_LISTEN, value: "0.0.0.0:{{ . }}"}
    {{- end }}
    {{- range .env }}
    - {{ toJson . }}
    {{- end }}
  {{- with .secrets }}
  envFrom:
    {{- /* The last to have a key wins, so of a Secret that is named twice the later stays. */}}
    {{- range reverse . | uniq | reverse }}
    - secretRef: {name: {{ quote . }}}
    {{- end }}
  {{- end }}
  {{- with $ports }}
  ports:
    {{- range $name, $port := . }}
    - {name: {{ $name }}, containerPort: {{ $port }}}
    {{- end }}
  {{- end }}
  {{- if $ports.monitor }}
  startupProbe:
    httpGet: {path: /healthz, port: monitor}
    periodSeconds: 2
    failureThreshold: 30
  # Not /readyz: a restart does not mend a broker or database that is down.
  livenessProbe:
    httpGet: {path: /healthz, port: monitor}
    timeoutSeconds: 5
  readinessProbe:
    httpGet: {path: /readyz, port: monitor}
    periodSeconds: 5
    timeoutSeconds: 3
  {{- else if $ports }}
  readinessProbe:
    tcpSocket: {port: {{ keys $ports | sortAlpha | first }}}
    periodSeconds: 2
  {{- end }}
  {{- if and $ports.monitor $ports.http }}
  # SIGTERM closes the port at once, so the pod has to leave its Service first.
  lifecycle:
    preStop:
      sleep: {seconds: 5}
  {{- end }}
  resources: {{ toJson .resources }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  volumeMounts:
    - {name: config, mountPath: /etc/hooklatch, readOnly: true}
    {{- range uniq .secrets }}
    - {name: secret-{{ sha256sum . | trunc 8 }}, mountPath: /secrets/{{ . }}, readOnly: true}
    {{- end }}
    {{- range $index, $path := prepend (.scratch | default list) "/tmp" }}
    - {name: scratch-{{ $index }}, mountPath: {{ $path }}}
    {{- end }}
{{- end -}}
{{- end -}}

{{/* (list $ POD): its Deployment and Service. */}}
{{- define "hooklatch.deployment" -}}
{{- $pod := last . -}}
{{- $id := list (first .) $pod.component -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
spec:
  {{- if eq $pod.autoscaling.by "none" }}
  replicas: {{ $pod.replicas }}
  {{- end }}
  strategy: {{ toJson ($pod.strategy | default (dict "rollingUpdate" (dict "maxUnavailable" 0))) }}
  selector:
    matchLabels:
      {{- include "hooklatch.selector" $id | nindent 6 }}
  template:
    {{- include "hooklatch.pod" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
spec:
  selector:
    {{- include "hooklatch.selector" $id | nindent 4 }}
  ports:
    {{- range $name, $port := $pod.ports }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
{{- end -}}
