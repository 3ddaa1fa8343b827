{{- $rules := dict .Release.Namespace (include "sandgate.ownRules" . | fromYaml) }}
{{- range include "sandgate.namespaces" . | splitList " " }}
{{- $_ := set $rules . (include "sandgate.sandboxRules" $ | fromYaml) }}
{{- end }}
{{- range $role := list "api" "gateway" "agent" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "sandgate.metadata" (merge (dict "role" $role) $) | nindent 2 }}
---
{{- range $namespace, $ofRole := $rules }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandgate-{{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "sandgate.labels" $ | nindent 4 }}
rules: {{- get $ofRole $role | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandgate-{{ $role }}
  namespace: {{ quote $namespace }}
  labels: {{- include "sandgate.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandgate-{{ $role }}}
subjects:
  - {kind: ServiceAccount, name: sandgate-{{ $role }}, namespace: {{ quote $.Release.Namespace }}}
---
{{- end }}
{{- end }}
{{- range $role, $rules := include "sandgate.clusterRules" . | fromYaml }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandgate-{{ $role }}
  labels: {{- include "sandgate.labels" $ | nindent 4 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandgate-{{ $role }}
  labels: {{- include "sandgate.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandgate-{{ $role }}}
subjects:
  - {kind: ServiceAccount, name: sandgate-{{ $role }}, namespace: {{ quote $.Release.Namespace }}}
---
{{- end }}
