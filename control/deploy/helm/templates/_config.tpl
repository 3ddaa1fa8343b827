{{/* The namespaces that hold sandboxes, separated by spaces. */}}
{{- define "sandgate.namespaces" -}}
  {{- $own := .Values.config.kubernetes.namespace -}}
  {{- $all := list $own -}}
  {{- range .Values.config.tenant -}}
    {{- $all = append $all (.namespace | default (printf "%s-%s" $own .name)) -}}
  {{- end -}}
  {{- if has .Release.Namespace $all -}}
    {{- fail (printf "sandboxes may not run in %s, which holds Sandgate's keys: change config.kubernetes.namespace or the tenant's" .Release.Namespace) -}}
  {{- end -}}
  {{- if ne (len $all) (len (uniq $all)) -}}
    {{- fail (printf "each tenant needs a namespace of its own, but they are: %s" (join ", " $all)) -}}
  {{- end -}}
  {{- join " " $all -}}
{{- end -}}

{{/* The name of the Secret with which all agents sign for the approvals webhook, if they need one. */}}
{{- define "sandgate.webhookSecret" -}}
  {{- $approvals := .Values.config.approvals | default dict -}}
  {{- if and $approvals.webhook (not $approvals.webhook_secret_file) -}}
    {{- .Values.webhookSecret | default "sandgate-webhook-secret" -}}
  {{- end -}}
{{- end -}}

{{/* Not empty if the runtime of every node, for the runtime class ., has user namespaces. It says so
also before Linux 6.3, where a pod's Secret volumes cannot be idmapped. */}}
{{- define "sandgate.hasUserNamespaces" -}}
  {{- $handler := "" -}}
  {{- if . -}}
    {{- $handler = (lookup "node.k8s.io/v1" "RuntimeClass" "" .).handler | default "?" -}}
  {{- end -}}
  {{- $nodes := (lookup "v1" "Node" "" "").items | default list -}}
  {{- $able := 0 -}}
  {{- range $nodes -}}
    {{- $isNew := regexFind "^[0-9]+[.][0-9]+" .status.nodeInfo.kernelVersion | default "0" | semverCompare ">=6.3" -}}
    {{- range .status.runtimeHandlers -}}
      {{- if and $isNew (eq (.name | default "") $handler) (dig "features" "userNamespaces" false .) -}}
        {{- $able = add1 $able -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- if and $nodes (eq (int $able) (len $nodes)) -}}yes{{- end -}}
{{- end -}}

{{/* The sandgate.toml of .role. */}}
{{- define "sandgate.config" -}}
  {{- $address := printf "sandgate-gateway.%s.svc:%v" .Release.Namespace .Values.gateway.service.port -}}
  {{- $config := dict
    "server" (dict "host" "0.0.0.0" "port" 8080)
    "runtime" (dict "type" "kubernetes")
    "gateway" (dict "listen" "0.0.0.0:28888" "public_address" $address)
    "egress" (dict "policy_dir" "/etc/sandgate/policies")
    "kubernetes" (dict "agent_service_account" "sandgate-agent")
  -}}
  {{- $config = mergeOverwrite $config (deepCopy .Values.config) -}}

  {{- $spec := dig "pod_template" "spec" dict $config.kubernetes -}}
  {{- $class := $spec.runtimeClassName | default $config.kubernetes.runtime_class | default (dig "secure_runtime" "k8s_runtime_class" "" $config) | default (dig "secure_runtime" "type" "" $config | lower) -}}
  {{- if and (not (hasKey $spec "hostUsers")) (include "sandgate.hasUserNamespaces" $class) -}}
    {{- $template := $config.kubernetes.pod_template | default dict -}}
    {{- $_ := set $config.kubernetes "pod_template" (set $template "spec" (set $spec "hostUsers" false)) -}}
  {{- end -}}

  {{- if ne .role "api" -}}
    {{- $_ := set $config "server" (omit $config.server "tls_certificate" "tls_key") -}}
    {{- /* So a change of pools or registries restarts no agent. */ -}}
    {{- $_ := unset $config "pool" -}}
    {{- $_ := unset $config "images" -}}
    {{- range $config.tenant -}}
      {{- $_ := unset (set . "api_keys" list) "pools" -}}
    {{- end -}}
  {{- end -}}
  {{- if eq .role "agent" -}}
    {{- $_ := set $config.server "drain_timeout" (printf "%ds" (int .Values.agentDrainSeconds)) -}}
    {{- $_ := set $config "gateway" (omit $config.gateway "tls_certificate" "tls_key" "signing_keys") -}}
  {{- end -}}
  {{- if ne .role "agent" -}}
    {{- $_ := unset $config "approvals" -}}
  {{- else if include "sandgate.webhookSecret" . -}}
    {{- $_ := set $config.approvals "webhook_secret_file" "/etc/sandgate/webhook/secret" -}}
  {{- end -}}
  {{- if eq .role "gateway" -}}
    {{- $_ := unset $config.egress "upstream_proxy" -}}
    {{- $_ := unset $config "flows" -}}
  {{- end -}}

  {{- range $name, $section := $config -}}
    {{- $many := kindIs "slice" $section -}}
    {{- range ternary $section (list $section) $many -}}
      {{- printf (ternary "[[%s]]\n" "[%s]\n" $many) $name -}}
      {{- range $key, $value := . -}}
        {{- printf "%s = %s\n" $key (include "sandgate.toml" $value) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{/* One TOML value. Helm's toToml would write every number of a values file as a float. */}}
{{- define "sandgate.toml" -}}
  {{- $parts := list -}}
  {{- if kindIs "map" . -}}
    {{- range $key, $value := . -}}
      {{- $parts = append $parts (printf "%s = %s" (toRawJson $key) (include "sandgate.toml" $value)) -}}
    {{- end -}}
    {{- printf "{%s}" (join ", " $parts) -}}
  {{- else if kindIs "slice" . -}}
    {{- range . -}}
      {{- $parts = append $parts (include "sandgate.toml" .) -}}
    {{- end -}}
    {{- printf "[%s]" (join ", " $parts) -}}
  {{- else -}}
    {{- toRawJson . -}}
  {{- end -}}
{{- end -}}
