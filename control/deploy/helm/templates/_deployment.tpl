{{/*
An unprivileged role, with its Service. Besides what sandgate.container takes, it takes .env and
.ports, the first of which is the Service's.
*/}}
{{- define "sandgate.deployment" -}}
{{- $own := get .Values .role -}}
{{- $selector := dict "sandgate.internal/role" .role | toJson -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandgate.metadata" . | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  selector: {matchLabels: {{ $selector }}}
  template:
    metadata: {{- include "sandgate.podMetadata" . | nindent 6 }}
    spec:
      {{- include "sandgate.pod" . | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ $selector }}}
      containers:
        - {{ include "sandgate.container" . | nindent 10 | trim }}
          env: {{ concat .env ($own.env | default list) | default list | toJson }}
          ports: {{ toJson .ports }}
          {{- with .Values.drainSeconds }}
          lifecycle: {preStop: {sleep: {seconds: {{ . }}}}}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sandgate.metadata" . | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type }}
  selector: {{ $selector }}
  ports:
    - name: http
      port: {{ $own.service.port }}
      targetPort: {{ (first .ports).name }}
      {{- with $own.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sandgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {{ $selector }}}
{{- end -}}
