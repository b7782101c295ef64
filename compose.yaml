# An orchestrator and one agent. docs/tutorials/agents.md has the steps.
name: fogward

x-confined: &confined
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  orchestrator:
    <<: *confined
    build: {context: ., target: orchestrator}
    image: fogward-orchestrator
    pull_policy: build
    shm_size: 2g
    stop_grace_period: 30s
    ports: ["${FOGWARD_PUBLISH:-127.0.0.1}:7443:7443"]
    volumes:
      - orchestrator:/var/lib/fogward
      - type: bind
        source: ${FOGWARD_PLANT:-./plant}
        target: /etc/fogward
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      test: [CMD, fogward, status, --state, /var/lib/fogward]
      interval: 30s
      start_period: 60s
      start_interval: 2s

  agent:
    <<: *confined
    build: {context: ., target: agent}
    image: fogward-agent
    pull_policy: build
    environment:
      FOGWARD_JOIN: ${FOGWARD_JOIN:-}
      FOGWARD_WEBHOOK_URL: ${FOGWARD_WEBHOOK_URL:-}
      FOGWARD_AGENT_CONFIG: ${FOGWARD_WEBHOOK_URL:+/etc/fogward/agent.yaml}
    volumes: ["agent:/var/lib/fogward", "./deploy/agent.yaml:/etc/fogward/agent.yaml:ro"]
    healthcheck:
      test: [CMD, fogward, status, --state, /var/lib/fogward]
      interval: 30s
      start_period: 30s

volumes:
  orchestrator:
  agent:
