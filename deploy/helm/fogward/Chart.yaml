apiVersion: v2
name: fogward
description: The Fogward orchestrator, and one agent on each node
type: application
version: 0.2.0
# Service-account tokens name their pod's node from this version.
kubeVersion: ">=1.30.0-0"
