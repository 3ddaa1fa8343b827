{{- if .Values.createNamespaces }}
{{- range include "sandgate.namespaces" . | splitList " " }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote . }}
  labels:
    {{- include "sandgate.labels" $ | nindent 4 }}
    # A sandbox mounts execd from its node, and no stricter level admits a hostPath volume.
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    # It may hold users' volumes.
    helm.sh/resource-policy: keep
{{- end }}
{{- end }}
