apiVersion: v2
name: sandgate
description: The network edge for AI-agent sandboxes, with the OpenSandbox API
type: application
version: 0.1.0
appVersion: 0.1.0
# For field selectors on custom resources.
kubeVersion: ">=1.31.0-0"
