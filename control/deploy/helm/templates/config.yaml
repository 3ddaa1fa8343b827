{{- range $role := list "api" "gateway" "agent" }}
{{- $context := merge (dict "role" $role) $ }}
apiVersion: v1
kind: Secret
metadata: {{- include "sandgate.metadata" $context | nindent 2 }}
data:
  sandgate.toml: {{ include "sandgate.config" $context | b64enc }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandgate.metadata" (merge (dict "role" "policies") .) | nindent 2 }}
data:
  {{- range $name, $text := .Values.policies }}
  {{ $name }}.toml: {{ toJson $text }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "sandgate.metadata" (merge (dict "role" "files") .) | nindent 2 }}
data: {{ toJson .Values.files }}
