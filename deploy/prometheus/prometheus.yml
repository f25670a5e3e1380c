# Scrapes a list of hosts. For Kubernetes, see kubernetes.yml.
global:
  scrape_interval: 30s
  evaluation_interval: 1m

rule_files: [alerts.yml]

scrape_configs:
  - job_name: allocprof
    static_configs:
      - targets: ["localhost:9484"]
    # Where allocprof has -web-config:
    # scheme: https
    # basic_auth: {username: prometheus, password_file: allocprof.password}
