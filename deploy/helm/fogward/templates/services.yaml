apiVersion: v1
kind: Service
metadata:
  name: {{ include "fogward.name" . }}
  labels: {{- include "fogward.selector" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "fogward.selector" . | nindent 4 }}
    app.kubernetes.io/component: orchestrator
  ports:
    - {name: gateway, port: 7443, targetPort: gateway}
    - {name: https, port: 8443, targetPort: https}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fogward.name" . }}-internal
  labels: {{- include "fogward.selector" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "fogward.selector" . | nindent 4 }}
    app.kubernetes.io/component: orchestrator
  ports:
    - {name: enrolment, port: 7444, targetPort: enrolment}
    - {name: metrics, port: 9464, targetPort: metrics}
