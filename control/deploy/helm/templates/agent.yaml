{{- $agent := merge (dict
  "role" "agent"
  "command" (list "cluster" "agent")
  "probe" (dict "path" "/health" "port" 28893)
  "started" (dict "exec" (dict "command" (list "test" "-e" "/sandgate-started")))
) . -}}
{{- $webhookSecret := include "sandgate.webhookSecret" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "sandgate.metadata" $agent | nindent 2 }}
spec:
  selector:
    matchLabels: {sandgate.internal/role: agent}
  # The new agent starts beside the old one, and takes the node from it.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata: {{- include "sandgate.podMetadata" $agent | nindent 6 }}
    spec:
      # It attaches programs to the node's ends of pods' links, and finds pods by their processes.
      hostNetwork: true
      hostPID: true
      terminationGracePeriodSeconds: {{ add .Values.agentDrainSeconds 30 }}
      dnsPolicy: ClusterFirstWithHostNet
      {{- include "sandgate.pod" $agent | nindent 6 }}
        - name: state
          hostPath: {path: /var/lib/sandgate, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: logs
          hostPath: {path: /var/log/pods, type: Directory}
        {{- with $webhookSecret }}
        - name: webhook
          secret: {secretName: {{ quote . }}}
        {{- end }}
        # It proves to the API which node this is, and is of no use at the apiserver.
        - name: identity
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: sandgate, expirationSeconds: 3600}
      containers:
        - {{ include "sandgate.container" $agent | nindent 10 | trim }}
            # Pinned programs must outlive this pod, so its mounts here are the node's.
            - {name: state, mountPath: /var/lib/sandgate, mountPropagation: Bidirectional}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: logs, mountPath: /var/log/pods, readOnly: true}
            - {name: identity, mountPath: /var/run/secrets/sandgate, readOnly: true}
            {{- if $webhookSecret }}
            - {name: webhook, mountPath: /etc/sandgate/webhook, readOnly: true}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range .Values.agent.env }}
            - {{ toJson . }}
            {{- end }}
          # It listens on 28891 and 28893. To declare them would keep two agents off one node.
          securityContext:
            privileged: true
{{- if and $webhookSecret (not .Values.webhookSecret) }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $webhookSecret | dig "data" "secret" "" | b64dec }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "sandgate.metadata" (merge (dict "role" "webhook-secret") .) | nindent 2 }}
data:
  secret: {{ $kept | default (printf "whsec_%s" (randBytes 32)) | b64enc }}
{{- end }}
