# Sandgate in a container, with its sandboxes as containers beside it. They keep running, and stay
# filtered, while this one is restarted or replaced. It has root's power over the node.
services:
  sandgate:
    image: sandgate
    build:
      context: ../..
      dockerfile: control/deploy/Dockerfile
    # Docker covers /proc/sys with a read-only mount, and the edge needs its network settings.
    entrypoint: [sh, -c, umount /proc/sys && exec sandgate serve --config /etc/sandgate.toml]
    restart: unless-stopped
    # It loads eBPF programs, makes links and mounts, and enters the namespaces of sandboxes.
    cap_add: [LEASE, NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
    security_opt: ["apparmor:unconfined", "label:disable", "seccomp:unconfined"]
    # The edge's uplink and firewall rules belong on the node.
    network_mode: host
    # It finds each sandbox's network through /proc.
    pid: host
    volumes:
      - ${SANDGATE_CONFIG:-./sandgate.toml}:/etc/sandgate.toml:ro
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # Docker must see these under the same paths as Sandgate does. The edge is kept alive by
      # mounts in the state directory, which "rshared" passes on to the node.
      - ${SANDGATE_DIR:-/var/lib/sandgate}:${SANDGATE_DIR:-/var/lib/sandgate}:rshared
      - ${DOCKER_ROOT:-/var/lib/docker}/volumes:${DOCKER_ROOT:-/var/lib/docker}/volumes
