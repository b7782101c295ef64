{{- $name := include "fogward.name" . }}
{{- $values := .Values.agent }}
{{- $heartbeat := list "sh" "-c" "find /var/lib/fogward/state/agent-status.pb -mmin -1 | grep -q ." }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-agent
  labels: {{- include "fogward.selector" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fogward.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels: {{- include "fogward.selector" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations:
        checksum/notify: {{ toJson $values.notify | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: {{ $name }}-agent
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext: {{- include "fogward.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      {{- if $values.hostPath }}
      initContainers:
        # The kubelet creates a host directory for root, and `fsGroup` does not apply to it.
        - name: state-owner
          image: {{ $values.image | quote }}
          command: [chown, "10001:10001", /var/lib/fogward]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources: {{- include "fogward.initResources" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fogward}
      {{- end }}
      containers:
        - name: agent
          image: {{ $values.image | quote }}
          args:
            - agent
            - --state=/var/lib/fogward/state
            - --kubernetes={{ $name }}-internal.{{ .Release.Namespace }}.svc:7444
            {{- if $values.notify }}
            - --config=/etc/fogward/agent.yaml
            {{- end }}
            {{- if $values.allowChaos }}
            - --allow-chaos
            {{- end }}
          # The status file's age is the agent's heartbeat, with or without the gateway.
          startupProbe:
            exec: {command: {{ toJson $heartbeat }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          {{- if not $values.allowChaos }}
          livenessProbe:
            exec: {command: {{ toJson $heartbeat }}}
            periodSeconds: 20
            timeoutSeconds: 10
          {{- end }}
          readinessProbe:
            exec: {command: [fogward, status, --state, /var/lib/fogward/state]}
            periodSeconds: 60
            timeoutSeconds: 30
          securityContext: {{- include "fogward.containerSecurity" . | nindent 12 }}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fogward}
            - {name: credentials, mountPath: /run/secrets/fogward, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $values.notify }}
            - {name: config, mountPath: /etc/fogward, readOnly: true}
            {{- end }}
            {{- if $values.secretName }}
            - {name: secrets, mountPath: /etc/fogward-secrets, readOnly: true}
            {{- end }}
            {{- range $values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: state
          {{- if $values.hostPath }}
          hostPath:
            path: {{ printf "%s/%s/%s" $values.hostPath .Release.Namespace $name | quote }}
            type: DirectoryOrCreate
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {audience: fogward, expirationSeconds: 600, path: token}
              - configMap: {name: {{ $name }}-authority}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
        {{- if $values.notify }}
        - {name: config, configMap: {name: {{ $name }}-agent}}
        {{- end }}
        {{- with $values.secretName }}
        - {name: secrets, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range $values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
