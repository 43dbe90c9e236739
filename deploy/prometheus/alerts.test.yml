# One sample a minute. The instance "ill" must raise each alert, and the others must not.
rule_files: [alerts.yml]

tests:
  - name: down
    interval: 1m
    input_series:
      - { series: 'up{job="convserve", instance="ill"}', values: 1 0x9 }
      - { series: 'up{job="convserve", instance="blinks"}', values: 1 1 1 0 1x6 }
      - { series: 'up{job="other", instance="foreign"}', values: 0x10 }
    alert_rule_test:
      - { alertname: ConvserveDown, eval_time: 2m }
      - alertname: ConvserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: convserve, instance: ill }
            exp_annotations: { summary: ill does not answer scrapes }
      - { alertname: ConvserveAbsent, eval_time: 10m }

  - name: absent
    interval: 1m
    input_series:
      - { series: 'up{job="convserve", instance="ill"}', values: 1 stale }
      - { series: 'up{job="other", instance="foreign"}', values: 1x10 }
    alert_rule_test:
      - { alertname: ConvserveAbsent, eval_time: 5m }
      - alertname: ConvserveAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, job: convserve }
            exp_annotations: { summary: Prometheus has no target in the job convserve }

  - name: not serving
    interval: 1m
    input_series:
      - { series: 'convserve_serving{instance="ill"}', values: 1 0x9 }
      - { series: 'convserve_worker_up{instance="ill", device="0"}', values: 1 0x9 }
      - { series: 'convserve_serving{instance="recovers"}', values: 1 0 0 1 0 1x5 }
    alert_rule_test:
      - { alertname: ConvserveNotServing, eval_time: 3m }
      - alertname: ConvserveNotServing
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: ill }
            exp_annotations: { summary: "ill runs, but its health is NOT_SERVING" }
      - { alertname: ConvserveDeviceWithoutWorker, eval_time: 10m }

  - name: one device of two has no worker
    interval: 1m
    input_series:
      - { series: 'convserve_serving{instance="ill"}', values: 1x10 }
      - { series: 'convserve_worker_up{instance="ill", device="0"}', values: 1x10 }
      - { series: 'convserve_worker_up{instance="ill", device="1"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: ConvserveDeviceWithoutWorker, eval_time: 3m }
      - alertname: ConvserveDeviceWithoutWorker
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, device: 1 }
            exp_annotations: { summary: Device 1 of ill has no worker }

  - name: one restart
    interval: 1m
    input_series:
      - { series: 'convserve_worker_restarts_total{instance="ill", device="0", cause="hang"}', values: 0x4 1x25 }
      - { series: 'convserve_worker_restarts_total{instance="ill", device="0", cause="crash"}', values: 9x30 }
      - { series: 'convserve_frontend_restarts_total{instance="ill"}', values: 0x4 1x25 }
      - { series: 'convserve_frontend_restarts_total{instance="long-ago"}', values: 9x30 }
    alert_rule_test:
      - alertname: ConvserveWorkerRestarted
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, device: 0, cause: hang }
            exp_annotations: { summary: "The worker of device 0 of ill ended: hang" }
      - { alertname: ConvserveWorkerRestarted, eval_time: 21m }
      - alertname: ConvserveFrontendRestarted
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations: { summary: A front end of ill ended }
      - { alertname: ConvserveFrontendRestarted, eval_time: 21m }
      - { alertname: ConvserveWorkerCrashLoop, eval_time: 15m }

  - name: workers end for several causes
    interval: 1m
    input_series:
      - { series: 'convserve_worker_restarts_total{instance="ill", device="0", cause="hang"}', values: 0x15 1+1x3 }
      - { series: 'convserve_worker_restarts_total{instance="ill", device="0", cause="crash"}', values: 0x15 1+1x3 }
      - { series: 'convserve_worker_restarts_total{instance="ill", device="1", cause="crash"}', values: 0x15 1+1x3 }
    alert_rule_test:
      - { alertname: ConvserveWorkerCrashLoop, eval_time: 17m }
      - alertname: ConvserveWorkerCrashLoop
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: critical, instance: ill, device: 0 }
            exp_annotations: { summary: The workers of device 0 of ill keep ending }

  - name: the whole server restarts
    interval: 1m
    input_series:
      - { series: 'convserve_process_cpu_seconds_total{instance="ill", role="supervisor"}', values: 9 1 2 1 2 1 }
      - { series: 'convserve_process_cpu_seconds_total{instance="upgraded", role="supervisor"}', values: 9 1+1x4 }
      - { series: 'convserve_process_cpu_seconds_total{instance="upgraded", role="worker"}', values: 9 1 2 1 2 1 }
    alert_rule_test:
      - { alertname: ConvserveServerCrashLoop, eval_time: 4m }
      - alertname: ConvserveServerCrashLoop
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: ill, role: supervisor }
            exp_annotations: { summary: ill has restarted 3 times in 30 minutes }

  - name: failed requests
    interval: 1m
    input_series:
      - { series: 'convserve_request_failures_total{instance="ill", reason="INTERNAL"}', values: 0x14 1x25 }
      - { series: 'convserve_request_failures_total{instance="ill", reason="UNAUTHENTICATED"}', values: 0x14 20x25 }
      - { series: 'convserve_request_failures_total{instance="typo", reason="UNAUTHENTICATED"}', values: 0x14 3x25 }
      - { series: 'convserve_request_failures_total{instance="typo", reason="INVALID_ARGUMENT"}', values: 0+99x40 }
    alert_rule_test:
      - alertname: ConvserveInternalErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, reason: INTERNAL }
            exp_annotations: { summary: Requests to ill have failed with INTERNAL }
      - { alertname: ConvserveInternalErrors, eval_time: 31m }
      - alertname: ConvserveAuthenticationFailures
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, reason: UNAUTHENTICATED }
            exp_annotations: { summary: ill is refusing requests that have no valid token }
      - { alertname: ConvserveAuthenticationFailures, eval_time: 26m }

  - name: job folder
    interval: 1m
    input_series:
      - { series: 'convserve_job_storage_failures_total{instance="ill"}', values: 0+30x20 }
      - { series: 'convserve_job_storage_failures_total{instance="mended"}', values: 0 9x20 }
    alert_rule_test:
      - { alertname: ConvserveJobsHeldUp, eval_time: 4m }
      - alertname: ConvserveJobsHeldUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations: { summary: Jobs on ill cannot use their folder }

  - name: state folder
    interval: 1m
    input_series:
      - { series: 'convserve_state_write_failures_total{instance="ill", device="0"}', values: 0x4 1x70 }
      - { series: 'convserve_state_write_failures_total{instance="mended", device="0"}', values: 7x75 }
    alert_rule_test:
      - alertname: ConvserveStateUnwritable
        eval_time: 50m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, device: 0 }
            exp_annotations: { summary: ill cannot write to its state folder }
      - { alertname: ConvserveStateUnwritable, eval_time: 66m }

  - name: overload
    interval: 1m
    input_series:
      - { series: 'convserve_request_failures_total{instance="ill", reason="OVERLOADED"}', values: 0+20x20 }
      - { series: 'convserve_requests_total{instance="ill", op="put", code="RESOURCE_EXHAUSTED"}', values: 0+20x20 }
      - { series: 'convserve_requests_total{instance="ill", op="forward", code="OK"}', values: 0+80x20 }
      - { series: 'convserve_request_failures_total{instance="busy", reason="OVERLOADED"}', values: 0+20x20 }
      - { series: 'convserve_request_failures_total{instance="busy", reason="TOO_LARGE"}', values: 0+200x20 }
      - { series: 'convserve_requests_total{instance="busy", op="forward", code="OK"}', values: 0+1000x20 }
      - { series: 'convserve_request_failures_total{instance="idle", reason="OVERLOADED"}', values: 5x20 }
      - { series: 'convserve_requests_total{instance="idle", op="forward", code="OK"}', values: 5x20 }
    alert_rule_test:
      - { alertname: ConvserveOverloaded, eval_time: 10m }
      - alertname: ConvserveOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations: { summary: ill sheds 20% of its requests }

  - name: limits
    interval: 1m
    input_series:
      - { series: 'convserve_limit{instance="ill", name="queue_length"}', values: 100x10 }
      - { series: 'convserve_queue_depth{instance="ill", device="0"}', values: 90x10 }
      - { series: 'convserve_queue_depth{instance="ill", device="1"}', values: 70x10 }
      - { series: 'convserve_limit{instance="ill", name="inflight_bytes"}', values: 1000x10 }
      - { series: 'convserve_inflight_bytes{instance="ill"}', values: 850x10 }
      - { series: 'convserve_limit{instance="ill", name="shared_bytes"}', values: 200x10 }
      - { series: 'convserve_shared_bytes{instance="ill"}', values: 200x10 }
      - { series: 'convserve_limit{instance="ill", name="resident_bytes", device="0"}', values: 400x10 }
      - { series: 'convserve_limit{instance="ill", name="resident_bytes", device="1"}', values: 800x10 }
      - { series: 'convserve_resident_bytes{instance="ill", device="0"}', values: 380x10 }
      - { series: 'convserve_resident_bytes{instance="ill", device="1"}', values: 380x10 }
      - { series: 'convserve_limit{instance="bursts", name="queue_length"}', values: 100x10 }
      - { series: 'convserve_queue_depth{instance="bursts", device="0"}', values: 100 0 0 100 0 0 100 0 0 100 100 }
      - { series: 'convserve_limit{instance="bursts", name="shared_bytes"}', values: 0x10 }
      - { series: 'convserve_shared_bytes{instance="bursts"}', values: 0x10 }
    alert_rule_test:
      - { alertname: ConvserveNearLimit, eval_time: 9m }
      - alertname: ConvserveNearLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, name: queue_length, device: 0 }
            exp_annotations: { summary: ill uses 90% of its queue_length limit }
          - exp_labels: { severity: warning, instance: ill, name: inflight_bytes }
            exp_annotations: { summary: ill uses 85% of its inflight_bytes limit }
          - exp_labels: { severity: warning, instance: ill, name: shared_bytes }
            exp_annotations: { summary: ill uses 100% of its shared_bytes limit }
          - exp_labels: { severity: warning, instance: ill, name: resident_bytes, device: 0 }
            exp_annotations: { summary: ill uses 95% of its resident_bytes limit }

  - name: device memory
    interval: 1m
    input_series:
      - { series: 'convserve_device_memory_shortages_total{instance="ill", device="0"}', values: 0x15 1+1x4 }
      - { series: 'convserve_device_memory_shortages_total{instance="once", device="0"}', values: 0x15 1x4 }
    alert_rule_test:
      - { alertname: ConvserveDeviceMemoryShort, eval_time: 17m }
      - alertname: ConvserveDeviceMemoryShort
        eval_time: 19m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, device: 0 }
            exp_annotations: { summary: Device 0 of ill keeps running out of memory }

  - name: slow queue
    interval: 1m
    input_series:
      - { series: 'convserve_queue_duration_seconds_bucket{instance="ill", device="0", le="1.0"}', values: 0+90x20 }
      - { series: 'convserve_queue_duration_seconds_bucket{instance="ill", device="0", le="2.5"}', values: 0+100x20 }
      - { series: 'convserve_queue_duration_seconds_bucket{instance="ill", device="0", le="+Inf"}', values: 0+100x20 }
      - { series: 'convserve_queue_duration_seconds_bucket{instance="ill", device="1", le="1.0"}', values: 0+98x20 }
      - { series: 'convserve_queue_duration_seconds_bucket{instance="ill", device="1", le="2.5"}', values: 0+100x20 }
      - { series: 'convserve_queue_duration_seconds_bucket{instance="ill", device="1", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - { alertname: ConvserveSlowQueue, eval_time: 10m }
      - alertname: ConvserveSlowQueue
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, device: 0 }
            exp_annotations: { summary: One task in 20 waits over a second for device 0 of ill }
