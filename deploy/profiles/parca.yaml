# Scrapes each service's heap profile into Parca. Give one URL for each host.
object_storage:
  bucket:
    type: FILESYSTEM
    config: {directory: ./data}

scrape_configs:
  - job_name: allocprof
    scrape_interval: 30s
    http_sd_configs:
      - url: http://localhost:9484/discovery
    profiling_config:
      pprof_config:
        memory: {enabled: true, path: /debug/pprof/allocs}
        process_cpu: {enabled: false}
        goroutine: {enabled: false}
        block: {enabled: false}
        mutex: {enabled: false}
