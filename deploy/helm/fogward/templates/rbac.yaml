{{- $name := include "fogward.name" . }}
# The agents' account has no permission, and its pods get no token for the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-agent
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-orchestrator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-orchestrator
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}-authority]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-orchestrator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-orchestrator}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-orchestrator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fogward:{{ .Release.Namespace }}:{{ $name }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fogward:{{ .Release.Namespace }}:{{ $name }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fogward:{{ .Release.Namespace }}:{{ $name }}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-orchestrator, namespace: {{ .Release.Namespace | quote }}}
