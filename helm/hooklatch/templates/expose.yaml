{{- $id := list . "ingress" }}
{{- with .Values.expose.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ required "Set expose.ingress.host." .host | quote }}
      http:
        paths:
          - path: /hooks
            pathType: Prefix
            backend:
              service:
                name: {{ include "hooklatch.name" $id }}
                port: {name: http}
{{- end }}
{{- end }}

{{- with .Values.expose.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}
  {{- fail "Set expose.httpRoute.parentRefs to your Gateway." }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "hooklatch.metadata" $id | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /hooks}
      backendRefs:
        - {name: {{ include "hooklatch.name" $id }}, port: 8080}
{{- end }}
{{- end }}
