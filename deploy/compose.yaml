# convserve on the CPU, with Prometheus and Grafana. Run ./make-secrets.sh first.
# For a GPU: docker compose -f compose.yaml -f compose.cuda.yaml up --build
name: convserve

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # It rotates its files.

services:
  convserve:
    <<: *confined
    image: convserve:cpu
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        ACCELERATOR: cpu
    environment:
      CONVSERVE_ENGINE: cpu
      CONVSERVE_DEVICE: all
      CONVSERVE_TOKEN_FILE: /run/secrets/tokens
    secrets: [tokens]
    group_add: ["${SECRETS_GID:?run ./make-secrets.sh first}"]
    # Clients are told the lanes' port, so it must be the same on both sides.
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:50053:50053"]
    read_only: true
    tmpfs: [/tmp]
    volumes: ["state:/var/lib/convserve"]
    # Above --drain-seconds.
    stop_grace_period: 40s

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/convserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    secrets: [grafana-password]
    group_add: ["${SECRETS_GID:?run ./make-secrets.sh first}"]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/convserve.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/convserve.yml:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  tokens:
    file: secrets/tokens
  grafana-password:
    file: secrets/grafana-password

volumes:
  state:
  prometheus:
  grafana:
