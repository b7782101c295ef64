# The plant file. The chart sets `listen`, `state`, `metrics`, `http.listen` and `kubernetes`.
# A machine's `bundle` is relative to /var/lib/fogward/bundles, and defaults to the machine's name.
plant:
  machines: {}

imagePullSecrets: []

orchestrator:
  # The Dockerfile's `orchestrator` target, in a registry that the nodes can reach.
  image: ""
  # A Secret whose keys become files in /etc/fogward-secrets, for `url_file` and `password_file`.
  secretName: ""
  storage:
    # The history takes up to `retention.gigabytes`, which is 16 by default.
    size: 32Gi
    # A local disk or a block device, since SQLite does not work on a network share.
    className: ""
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  extraVolumes: []
  extraVolumeMounts: []

service:
  # With LoadBalancer or NodePort, hosts outside the cluster reach the gateway and the console.
  # The enrolment and metrics ports are never exposed.
  type: ClusterIP

agent:
  # The Dockerfile's `agent` target.
  image: ""
  secretName: ""
  # The `notify` section of the agent file.
  notify: {}
  allowChaos: false
  # The directory on each node for the agent's state. If it is empty, the state is deleted with the
  # pod, and so are the rows that its sources have spooled.
  hostPath: /var/lib/fogward-kubernetes
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  extraVolumes: []
  extraVolumeMounts: []
