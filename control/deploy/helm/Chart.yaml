apiVersion: v2
name: sandgate
description: The network edge for AI-agent sandboxes, with the OpenSandbox API
type: application
version: 0.1.0
appVersion: 0.1.0
# For field selectors on custom resources, and tokens that name their node.
kubeVersion: ">=1.32.0-0"
