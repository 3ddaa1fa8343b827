{{/*
What the pods of all roles share. Each of these takes the chart's context with .role added. Names
are fixed, because agents hold ports of their nodes, and so a cluster has room for one release.
*/}}

{{- define "sandgate.labels" -}}
app.kubernetes.io/name: sandgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "sandgate.metadata" -}}
name: sandgate-{{ .role }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "sandgate.labels" . | nindent 2 }}
{{- end -}}

{{- define "sandgate.podMetadata" -}}
labels:
  sandgate.internal/role: {{ .role }}
  {{- include "sandgate.labels" . | nindent 2 }}
annotations:
  # The configuration is read only at a start.
  checksum/config: {{ list (include "sandgate.config" .) (ternary .Values.apiKey "" (eq .role "api")) | toJson | sha256sum }}
  {{- with (get .Values .role).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* It ends in the list of volumes, so that more can follow. */}}
{{- define "sandgate.pod" -}}
{{- $own := get .Values .role -}}
serviceAccountName: sandgate-{{ .role }}
enableServiceLinks: false
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") ($own.nodeSelector | default dict) | toJson }}
{{- range $key := list "tolerations" "priorityClassName" }}
{{- with get $own $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
volumes:
  - name: config
    projected:
      sources:
        - secret: {name: sandgate-{{ .role }}}
        - configMap: {name: sandgate-files}
  - name: policies
    configMap: {name: sandgate-policies}
  {{- range $own.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* It also takes .command, .probe, and .started if the startup probe differs. It ends in the list of mounts. */}}
{{- define "sandgate.container" -}}
{{- $own := get .Values .role -}}
name: {{ .role }}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args: {{ concat .command (list "--config" "/etc/sandgate/config/sandgate.toml") | toJson }}
resources: {{ toJson ($own.resources | default dict) }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe: {{ merge (dict "periodSeconds" 1 "timeoutSeconds" 5 "failureThreshold" 600) (.started | default (dict "httpGet" .probe)) | toJson }}
readinessProbe: {httpGet: {{ toJson .probe }}, periodSeconds: 5, timeoutSeconds: 5}
livenessProbe: {httpGet: {{ toJson .probe }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
volumeMounts:
  - {name: config, mountPath: /etc/sandgate/config, readOnly: true}
  - {name: policies, mountPath: /etc/sandgate/policies, readOnly: true}
  {{- range $own.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}
