apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fogward.name" . }}-plant
data:
  plant.yaml: | {{- include "fogward.plant" . | nindent 4 }}
---
# The orchestrator writes its CA certificate here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fogward.name" . }}-authority
{{- with .Values.agent.notify }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fogward.name" $ }}-agent
data:
  agent.yaml: | {{- dict "notify" . | toYaml | nindent 4 }}
{{- end }}
