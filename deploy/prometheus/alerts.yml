# A leak is a function whose floor, its least live bytes over a window, rose twice running. A sawtooth
# leaves the floor alone, and a cache that fills raises it once. The square root is four standard
# deviations of sampling noise; 524288 in it is the -interval. The function is the user's first, so
# a leak by many paths is one alert, with the stack that holds most.
groups:
  - name: allocprof-leaks
    rules:
      - record: allocprof:heap_resident_bytes
        expr: sum without (stack_id, function) (allocprof_resident_bytes{memory=~".*heap"})

      - alert: AllocprofLeak
        expr: |
          sum without (stack_id) (min_over_time(allocprof_inuse_bytes{stack_id!="other"}[30m]) - min_over_time(allocprof_inuse_bytes[30m] offset 1h))
            > 16 * 2^20 + 4 * sqrt(2 * 524288 * sum without (stack_id) (allocprof_inuse_bytes))
          and
          sum without (stack_id) (min_over_time(allocprof_inuse_bytes[30m] offset 1h) - min_over_time(allocprof_inuse_bytes[30m] offset 2h))
            > 16 * 2^20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_name }} on {{ $labels.instance }} keeps {{ $value | humanize1024 }}B more each hour from {{ $labels.function }}"
          stack: &stack >-
            {{ with printf "topk(1, allocprof_inuse_bytes{instance=%q, function=%q} * on (instance, stack_id) group_left (stack) allocprof_stack_info)"
            $labels.instance $labels.function | query }}{{ . | first | label "stack" }}{{ end }}

      - alert: AllocprofFastLeak
        expr: |
          sum without (stack_id) (min_over_time(allocprof_inuse_bytes{stack_id!="other"}[5m]) - min_over_time(allocprof_inuse_bytes[5m] offset 10m))
            > 256 * 2^20 + 4 * sqrt(2 * 524288 * sum without (stack_id) (allocprof_inuse_bytes))
          and
          sum without (stack_id) (min_over_time(allocprof_inuse_bytes[5m] offset 10m) - min_over_time(allocprof_inuse_bytes[5m] offset 20m))
            > 256 * 2^20
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service_name }} on {{ $labels.instance }} keeps {{ $value | humanize1024 }}B more every ten minutes from {{ $labels.function }}"
          stack: *stack

      # For mappings, stacks and shared memory. Its RSS must have grown too, or a cache that turns over would pass.
      - alert: AllocprofResidentGrowth
        expr: |
          sum without (stack_id) (min_over_time(allocprof_resident_bytes{stack_id!="other", memory!~".*heap"}[30m]) - min_over_time(allocprof_resident_bytes[30m] offset 1h))
            > 16 * 2^20 + 4 * sqrt(2 * 524288 * sum without (stack_id) (allocprof_resident_bytes))
          and
          sum without (stack_id) (min_over_time(allocprof_resident_bytes[30m] offset 1h) - min_over_time(allocprof_resident_bytes[30m] offset 2h))
            > 16 * 2^20
          and ignoring (function, memory)
          sum without (kind) (
            min_over_time(allocprof_process_memory_bytes{kind!="file"}[30m]) - min_over_time(allocprof_process_memory_bytes[30m] offset 1h)
          ) > 16 * 2^20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_name }} on {{ $labels.instance }} has {{ $value | humanize1024 }}B more {{ $labels.memory }} memory resident each hour, touched by {{ $labels.function }}"
          stack: >-
            {{ with printf "topk(1, allocprof_resident_bytes{instance=%q, function=%q} * on (instance, stack_id) group_left (stack) allocprof_stack_info)"
            $labels.instance $labels.function | query }}{{ . | first | label "stack" }}{{ end }}

      # A heap reuses its pages, so the function that first touched one is no evidence, and is not named.
      - alert: AllocprofHeapGrowth
        expr: |
          min_over_time(allocprof:heap_resident_bytes[30m]) - min_over_time(allocprof:heap_resident_bytes[30m] offset 1h)
            > 16 * 2^20 + 4 * sqrt(2 * 524288 * allocprof:heap_resident_bytes)
          and
          min_over_time(allocprof:heap_resident_bytes[30m] offset 1h) - min_over_time(allocprof:heap_resident_bytes[30m] offset 2h)
            > 16 * 2^20
          and ignoring (memory)
          sum without (kind) (
            min_over_time(allocprof_process_memory_bytes{kind!="file"}[30m]) - min_over_time(allocprof_process_memory_bytes[30m] offset 1h)
          ) > 16 * 2^20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_name }} on {{ $labels.instance }} has {{ $value | humanize1024 }}B more {{ $labels.memory }} memory resident each hour"

      - alert: AllocprofOOMKill
        expr: increase(allocprof_postmortems_total{cause="oom"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A process on {{ $labels.instance }} was OOM-killed; its last profile is in the -postmortems folder"

  - name: allocprof-health
    rules:
      - alert: AllocprofDown
        expr: up{job="allocprof"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "allocprof on {{ $labels.instance }} does not answer, so leaks there go unseen"

      # Half again the default -budget.
      - alert: AllocprofOverBudget
        expr: allocprof_target_cost_ratio > 0.03
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Profiling costs {{ $labels.comm }} on {{ $labels.instance }} {{ $value | humanizePercentage }} of a core"

      - alert: AllocprofDroppingEvents
        expr: rate(allocprof_drops_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "allocprof on {{ $labels.instance }} keeps losing events: {{ $labels.reason }}"

      - alert: AllocprofLosingPushes
        expr: rate(allocprof_push_profiles_total{result!="sent"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Profiles from {{ $labels.instance }} do not reach Pyroscope: {{ $labels.result }}"
