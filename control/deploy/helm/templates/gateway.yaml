{{ include "sandgate.deployment" (merge (dict
  "role" "gateway"
  "command" (list "cluster" "gateway")
  "probe" (dict "path" "/health" "port" "status")
  "ports" (list (dict "name" "http" "containerPort" 28888) (dict "name" "status" "containerPort" 8080) (dict "name" "control" "containerPort" 28891))
  "env" list
) .) }}
