# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: of all the ways to grow, only a leak is one
    interval: 1m
    input_series:
      # 2 MiB a minute by two paths, of which the second alone would be too small to tell.
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="leak", stack_id="5b1d"}
        values: 0+1966080x240
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="leak", stack_id="11c0"}
        values: 0+131072x240
      - series: allocprof_stack_info{instance="a", function="leak", stack_id="11c0", stack="main;retry;leak"}
        values: 1x240
      - series: allocprof_stack_info{instance="a", function="leak", stack_id="5b1d", stack="main;serve;leak"}
        values: 1x240
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="steady", stack_id="steady"}
        values: 4294967296x240
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="cache_that_fills", stack_id="cache_that_fills"}
        values: 0+20971520x30 629145600x210
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="one_step", stack_id="one_step"}
        values: 0x100 2147483648x140
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="sawtooth", stack_id="sawtooth"}
        values: 0+104857600x24 0+104857600x24 0+104857600x24 0+104857600x24 0+104857600x24 0+104857600x24 0+104857600x24 0+104857600x24
      # 1 MiB a minute on 8 GiB, where one standard deviation is 64 MiB.
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="within_noise", stack_id="within_noise"}
        values: 8589934592+1048576x240
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="restarted", stack_id="restarted"}
        values: 0+2097152x125 0+2097152x115
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="exited", stack_id="exited"}
        values: 0+2097152x125 stale
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="other", stack_id="other"}
        values: 0+104857600x240
    alert_rule_test:
      - {eval_time: 2h, alertname: AllocprofLeak}
      - eval_time: 2h40m
        alertname: AllocprofLeak
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, service_name: shop, function: leak}
            exp_annotations:
              summary: shop on a keeps 120MiB more each hour from leak
              stack: main;serve;leak
      - {eval_time: 2h, alertname: AllocprofFastLeak}

  - name: resident growth names its stack, if the process grows too
    interval: 1m
    input_series:
      - series: allocprof_resident_bytes{instance="a", service_name="shop", function="map_more", stack_id="77aa", memory="anon"}
        values: 0+2097152x240
      - series: allocprof_process_memory_bytes{instance="a", service_name="shop", kind="anon"}
        values: 1000000000+2097152x240
      - series: allocprof_stack_info{instance="a", function="map_more", stack_id="77aa", stack="main;map_more"}
        values: 1x240
      - series: allocprof_resident_bytes{instance="a", service_name="cache", function="turn_over", stack_id="turn_over", memory="heap"}
        values: 0+2097152x240
      - series: allocprof_process_memory_bytes{instance="a", service_name="cache", kind="anon"}
        values: 1000000000x240
      - series: allocprof_process_memory_bytes{instance="a", service_name="cache", kind="file"}
        values: 0+2097152x240
    alert_rule_test:
      - {eval_time: 2h, alertname: AllocprofResidentGrowth}
      - eval_time: 2h40m
        alertname: AllocprofResidentGrowth
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, service_name: shop, function: map_more, memory: anon}
            exp_annotations:
              summary: shop on a has 120MiB more anon memory resident each hour, touched by map_more
              stack: main;map_more

  - name: growth in a heap names the runtime, and not the function that touched the pages
    interval: 1m
    input_series:
      - series: allocprof_resident_bytes{instance="a", service_name="shop", function="render", stack_id="render", memory="go_heap"}
        values: 0+2097152x240
      - series: allocprof_process_memory_bytes{instance="a", service_name="shop", kind="anon"}
        values: 0+2097152x240
    alert_rule_test:
      - {eval_time: 2h40m, alertname: AllocprofResidentGrowth}
      - eval_time: 2h40m
        alertname: AllocprofHeapGrowth
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, service_name: shop, memory: go_heap}
            exp_annotations: {summary: shop on a has 120MiB more go_heap memory resident each hour}

  - name: a fast leak is told within half an hour
    interval: 1m
    input_series:
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="flood", stack_id="flood"}
        values: 0+62914560x60
      - series: allocprof_inuse_bytes{instance="a", service_name="shop", function="burst", stack_id="burst"}
        values: 0+629145600x4 2516582400x55
    alert_rule_test:
      - {eval_time: 20m, alertname: AllocprofFastLeak}
      - eval_time: 30m
        alertname: AllocprofFastLeak
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, service_name: shop, function: flood}
            exp_annotations:
              summary: shop on a keeps 600MiB more every ten minutes from flood
              stack: ""

  - name: host a is in trouble, and host b had only a moment of it
    interval: 1m
    input_series:
      - {series: 'up{job="allocprof", instance="a"}', values: 1x10 0x50}
      - {series: 'up{job="allocprof", instance="b"}', values: 1x48 0x1 1x10}
      - {series: 'allocprof_postmortems_total{cause="oom", instance="a"}', values: 0x45 1x15}
      - {series: 'allocprof_postmortems_total{cause="oom", instance="b"}', values: 0x5 1x55}
      - {series: 'allocprof_target_cost_ratio{comm="shop", instance="a"}', values: 0.05x60}
      - {series: 'allocprof_target_cost_ratio{comm="shop", instance="b"}', values: 0.02x48 0.05x1 0.02x10}
      - {series: 'allocprof_drops_total{reason="stacks_full", instance="a"}', values: 0+5x60}
      - {series: 'allocprof_drops_total{reason="stacks_full", instance="b"}', values: 0x47 900x13}
      - {series: 'allocprof_push_profiles_total{result="rejected", instance="a"}', values: 0+4x60}
      - {series: 'allocprof_push_profiles_total{result="rejected", instance="b"}', values: 0x47 4x13}
      - {series: 'allocprof_push_profiles_total{result="sent", instance="b"}', values: 0+4x60}
    alert_rule_test:
      - eval_time: 50m
        alertname: AllocprofDown
        exp_alerts:
          - exp_labels: {severity: warning, job: allocprof, instance: a}
            exp_annotations: {summary: "allocprof on a does not answer, so leaks there go unseen"}
      - eval_time: 50m
        alertname: AllocprofOOMKill
        exp_alerts:
          - exp_labels: {severity: warning, cause: oom, instance: a}
            exp_annotations: {summary: "A process on a was OOM-killed; its last profile is in the -postmortems folder"}
      - eval_time: 50m
        alertname: AllocprofOverBudget
        exp_alerts:
          - exp_labels: {severity: warning, comm: shop, instance: a}
            exp_annotations: {summary: "Profiling costs shop on a 5% of a core"}
      - eval_time: 50m
        alertname: AllocprofDroppingEvents
        exp_alerts:
          - exp_labels: {severity: info, reason: stacks_full, instance: a}
            exp_annotations: {summary: "allocprof on a keeps losing events: stacks_full"}
      - eval_time: 50m
        alertname: AllocprofLosingPushes
        exp_alerts:
          - exp_labels: {severity: warning, result: rejected, instance: a}
            exp_annotations: {summary: "Profiles from a do not reach Pyroscope: rejected"}
