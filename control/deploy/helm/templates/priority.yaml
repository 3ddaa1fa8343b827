{{- if eq .Values.agent.priorityClassName "sandgate-agent" }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: sandgate-agent
  labels: {{- include "sandgate.labels" . | nindent 4 }}
description: First in the scheduler's queue, and never the cause of an eviction.
# The highest that is not reserved for the system.
value: 1000000000
preemptionPolicy: Never
{{- end }}
