# Built from control/deploy/Dockerfile. Every role runs it.
image:
  repository: sandgate
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The operator's key. With neither, one is generated and kept in the Secret sandgate-api-key.
apiKey: ""
# A Secret that has it under `key`.
apiKeySecret: ""
# A Secret that has the key of config.approvals.webhook under `secret`. Empty: one is generated and
# kept in the Secret sandgate-webhook-secret.
webhookSecret: ""

# sandgate.toml, as YAML. `sandgate init-config` explains every key. The chart sets the runtime, the
# ports, state_dir and policy_dir, and gives each role only the keys and credentials that it needs.
config:
  kubernetes:
    # The operator's sandboxes. A tenant's are in `{namespace}-{name}`, unless it names another.
    namespace: sandboxes
  # gateway:
  #   public_address: gate.example.com    # Absent: the gateway's Service, within the cluster
  # egress:
  #   internal: [198.51.100.0/24]         # Public addresses to close, besides the cluster's own
  #   default_policy: agent
  #   guardrail: guardrail.toml
  # approvals:
  #   webhook: https://decider.example.com/ask
  # images:
  #   trusted_registries: [registry.corp.example]    # API callers may name it at a private address
  # otel:
  #   endpoint: http://collector.monitoring:4318    # Flows, the audit trail and traces
  # pool:
  #   - {name: warm, image: "python:3.12", size: 10}
  # tenant:
  #   - {name: acme, api_keys: [replace-with-a-long-random-key]}

# The text of each policy file, by the policy's name. A change needs no restart.
policies: {}
# Files that `config` names, such as a guardrail or a CA, by file name. They are not kept secret.
files: {}

# Off if the namespaces of the sandboxes exist already. They must admit hostPath volumes.
createNamespaces: true
# How long an API or gateway pod keeps serving while its Service forgets it.
drainSeconds: 5
# How long an agent that has been replaced keeps the connections that it has.
agentDrainSeconds: 3600

api:
  replicas: 2
  service:
    type: ClusterIP
    port: 8080
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # Every role takes these. Use them for TLS keys, and for the secrets that policy files name.
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

gateway:
  replicas: 2
  service:
    type: ClusterIP
    port: 28888
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 64Mi}

# A sandbox fails on a node that has no agent. If this has a nodeSelector, give the same one to
# config.kubernetes.pod_template.
agent:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  tolerations:
    - operator: Exists
  # The chart's own class, which preempts nothing. In a rollout a node has two agents, and a class
  # such as system-node-critical would evict sandboxes from a full one.
  priorityClassName: sandgate-agent
