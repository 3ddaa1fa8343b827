{{- $secured := dig "server" "tls_certificate" "" .Values.config -}}
{{- $key := dict "name" (.Values.apiKeySecret | default "sandgate-api-key") "key" "key" -}}
{{ include "sandgate.deployment" (merge (dict
  "role" "api"
  "command" (list "serve")
  "probe" (dict "path" "/health" "port" "http" "scheme" (ternary "HTTP" "HTTPS" (empty $secured)))
  "ports" (list (dict "name" "http" "containerPort" 8080) (dict "name" "agents" "containerPort" 28890))
  "env" (list (dict "name" "OPENSANDBOX_SERVER_API_KEY" "valueFrom" (dict "secretKeyRef" $key)))
) .) }}
{{- if not .Values.apiKeySecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace "sandgate-api-key" | dig "data" "key" "" | b64dec }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "sandgate.metadata" (merge (dict "role" "api-key") .) | nindent 2 }}
data:
  key: {{ .Values.apiKey | default $kept | default (randAlphaNum 43) | b64enc }}
{{- end }}
