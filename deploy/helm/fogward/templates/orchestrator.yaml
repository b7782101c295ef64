{{- $name := include "fogward.name" . }}
{{- $values := .Values.orchestrator }}
{{- $plant := include "fogward.plant" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}-orchestrator
  labels: {{- include "fogward.selector" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}-internal
  # With OrderedReady, a pod whose plant file is invalid would block the upgrade that corrects it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fogward.selector" . | nindent 6 }}
      app.kubernetes.io/component: orchestrator
  template:
    metadata:
      labels: {{- include "fogward.selector" . | nindent 8 }}
        app.kubernetes.io/component: orchestrator
      annotations:
        checksum/plant: {{ sha256sum $plant | quote }}
        kubectl.kubernetes.io/default-container: orchestrator
    spec:
      serviceAccountName: {{ $name }}-orchestrator
      enableServiceLinks: false
      # The pause container then reaps orphaned processes.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 60
      securityContext: {{- include "fogward.podSecurity" . | nindent 8 }}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      initContainers:
        # `kubectl cp` needs a running container, and `serve` exits if a bundle is missing.
        - name: bundles
          image: {{ $values.image | quote }}
          command:
            - sh
            - -c
            - |
              trap 'exit 1' TERM
              mkdir -p /var/lib/fogward/bundles
              for bundle; do
                [ -e "$bundle/bundle.json" ] || echo "waiting for $bundle"
                until [ -e "$bundle/bundle.json" ]; do sleep 2; done
              done
            - sh
            {{- range (fromYaml $plant).machines }}
            - {{ .bundle | quote }}
            {{- end }}
          securityContext: {{- include "fogward.containerSecurity" . | nindent 12 }}
          resources: {{- include "fogward.initResources" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fogward}
            {{- range $values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      containers:
        - name: orchestrator
          image: {{ $values.image | quote }}
          args: [serve, /etc/fogward/plant.yaml]
          ports:
            - {name: gateway, containerPort: 7443}
            - {name: enrolment, containerPort: 7444}
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          securityContext: {{- include "fogward.containerSecurity" . | nindent 12 }}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/fogward}
            - {name: plant, mountPath: /etc/fogward, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if $values.secretName }}
            - {name: secrets, mountPath: /etc/fogward-secrets, readOnly: true}
            {{- end }}
            {{- range $values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: plant, configMap: {name: {{ $name }}-plant}}
        - {name: tmp, emptyDir: {sizeLimit: 4Gi}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        {{- with $values.secretName }}
        - {name: secrets, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range $values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $values.storage.size | quote }}}}
