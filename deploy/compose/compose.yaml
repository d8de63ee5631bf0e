# Toolcell on one host. docs/guides/deploy.md has the steps.
x-hardened: &hardened
  user: "${TOOLCELL_UID:?set it to the user who owns tls/key.pem}"
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  runtime:
    <<: *hardened
    image: "toolcell-runtime:${TOOLCELL_TAG:-latest}"
    group_add: ["${DOCKER_GID:?set it to the group of the Docker socket}"]
    ports: ["${TOOLCELL_PUBLISH:-127.0.0.1:7443}:7443"]
    volumes:
      # Whoever holds this is root on the host. Only the runtime gets it.
      - /var/run/docker.sock:/var/run/docker.sock
      - ./config:/etc/toolcell:ro
      - ./tls:/run/tls:ro
      - state:/var/lib/toolcell
    stop_grace_period: 90s

  orchestrator:
    <<: *hardened
    profiles: [agents]
    image: "toolcell-orchestrator:${TOOLCELL_TAG:-latest}"
    command: [agent-server, --listen, "0.0.0.0:7450", --certificate, /run/tls/cert.pem, --key, /run/tls/key.pem]
    depends_on: [runtime]
    ports: ["${TOOLCELL_PUBLISH_AGENTS:-127.0.0.1:7450}:7450"]
    environment:
      TOOLCELL_ADDRESS: runtime:7443
      TOOLCELL_CA: /run/tls/ca.pem
      # These come from the shell. The runtime never gets them.
      TOOLCELL_TOKEN:
      TOOLCELL_MODEL:
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
    volumes:
      - ./config:/etc/toolcell:ro
      - ./tls:/run/tls:ro

volumes:
  state:
