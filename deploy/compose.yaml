# In this folder:
#   echo "WARMTURN_CLUSTER_TOKEN=$(openssl rand -hex 24)" > .env
#   docker compose up --build
name: warmturn

x-warmturn: &warmturn
  image: warmturn:0.1.0-cpu
  pull_policy: never # the router's service builds it
  env_file: [{path: .env, required: false}] # all of it, so that a misspelt name is noticed
  environment:
    WARMTURN_CONFIG: /etc/warmturn/config.yaml
    WARMTURN_CLUSTER_TOKEN: ${WARMTURN_CLUSTER_TOKEN:?put a secret of your choice in .env}
    WARMTURN_API_KEY: # these are passed on from the shell too, if they are set
    WARMTURN_REVISION:
    HF_TOKEN:
  volumes:
    - ./config.yaml:/etc/warmturn/config.yaml:ro
    - cache:/cache # the workers map one copy of the packed weights from here
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 45s
  restart: unless-stopped

x-worker: &worker
  <<: *warmturn
  shm_size: 1gb
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8101/ready')"]
    interval: 10s
    start_period: 30m

services:
  router:
    <<: *warmturn
    build: {context: .., dockerfile: deploy/Dockerfile.cpu}
    command: [router, --port=8000]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 10s
      start_period: 30m

  prefill:
    <<: *worker
    command: [prefill, --port=8100]

  decode:
    <<: *worker
    command: [decode, --port=8100]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.1
    environment: # anyone who reaches the port may look, and there is no account to guess
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/warmturn.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/warmturn.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/warmturn.yaml:ro
      - ../helm/files/dashboard.json:/etc/grafana/dashboards/warmturn.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
