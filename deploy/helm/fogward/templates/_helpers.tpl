{{- define "fogward.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "fogward.selector" -}}
app.kubernetes.io/name: fogward
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fogward.host" -}}
{{ include "fogward.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "fogward.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "fogward.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "fogward.initResources" -}}
requests: {cpu: 10m, memory: 16Mi}
limits: {memory: 128Mi}
{{- end }}

{{/* The plant file: `plant`, with absolute bundle paths and the chart's addresses. */}}
{{- define "fogward.plant" -}}
{{- $name := include "fogward.name" . }}
{{- $host := include "fogward.host" . }}
{{- $plant := deepCopy .Values.plant }}
{{- $http := $plant.http | default dict }}
{{- range $key := list "listen" "state" "metrics" "kubernetes" }}
  {{- if hasKey $plant $key }}{{ fail (printf "the chart sets plant.%s: remove it" $key) }}{{ end }}
{{- end }}
{{- if hasKey $http "listen" }}{{ fail "the chart sets plant.http.listen: remove it" }}{{ end }}
{{- range $machineName, $machine := $plant.machines }}
  {{- $machine = $machine | default dict }}
  {{- $bundle := $machine.bundle | default $machineName | toString }}
  {{- if not (isAbs $bundle) }}{{ $bundle = printf "/var/lib/fogward/bundles/%s" $bundle }}{{ end }}
  {{- $_ := set $plant.machines $machineName (set $machine "bundle" $bundle) }}
{{- end }}
{{- $hosts := list $name (printf "%s.%s" $name .Release.Namespace) $host (printf "%s.cluster.local" $host) }}
{{- $_ := set $http "hosts" (concat $hosts ($http.hosts | default list)) }}
{{- $_ := set $plant "http" (set $http "listen" "0.0.0.0:8443") }}
{{- $_ := set $plant "advertise" ($plant.advertise | default (printf "%s:7443" $host)) -}}
listen: 0.0.0.0:7443
metrics: 0.0.0.0:9464
state: /var/lib/fogward/state
kubernetes:
  listen: 0.0.0.0:7444
  gateway: {{ $host }}:7443
  service_account: {{ $name }}-agent
  config_map: {{ $name }}-authority
{{ toYaml $plant }}
{{- end }}
