# A plant file for the container and for the systemd unit. Both read it from /etc/fogward.
listen: 0.0.0.0:7443
advertise: orchestrator:7443  # The host and port that agents connect to.
state: /var/lib/fogward
machines:
  press-1: {bundle: bundles/press-1}
