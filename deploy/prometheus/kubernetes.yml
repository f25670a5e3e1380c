# Scrapes the DaemonSet. Prometheus must be allowed to list and watch pods in its namespace.
global:
  scrape_interval: 30s
  evaluation_interval: 1m

rule_files: [alerts.yml]

scrape_configs:
  - job_name: allocprof
    # namespace and pod are those of the profiled process, not allocprof's own.
    honor_labels: true
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [allocprof]}
        selectors: [{role: pod, label: app.kubernetes.io/name=allocprof}]
    relabel_configs:
      # The node outlasts allocprof's pod and its address.
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
