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
            exp_annotations:
              summary: ill does not answer scrapes
              action: >-
                Read the end of the log, where a server that cannot start says why. If it runs, check --metrics-listen
                and the network.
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
            exp_annotations:
              summary: Prometheus has no target in the job convserve
              action: >-
                Check that the pods exist, and that their Prometheus job is named convserve.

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
            exp_annotations:
              summary: "ill runs, but its health is NOT_SERVING"
              action: >-
                Read in the log why workers cannot start, and check the driver and the GPU. A long --warm also raises
                this alert.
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
            exp_annotations:
              summary: Device 1 of ill has no worker
              action: >-
                Check that GPU, or leave it out of --device. The others go on serving.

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
            exp_annotations:
              summary: "The worker of device 0 of ill ended: hang"
              action: >-
                Read in the log what the worker ran. If the cause is killed, check whether the host ran out of memory.
                Clients must put their resident tensors again.
      - { alertname: ConvserveWorkerRestarted, eval_time: 21m }
      - alertname: ConvserveFrontendRestarted
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations:
              summary: A front end of ill ended
              action: >-
                Check the host's memory against --inflight-bytes. If there was enough, report a bug with the log.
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
            exp_annotations:
              summary: The workers of device 0 of ill keep ending
              action: >-
                Read in the log what the workers ran. If it names different problems, or none, check the GPU and its
                driver.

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
            exp_annotations:
              summary: ill has restarted 3 times in 30 minutes
              action: >-
                Check the container's memory limit and its liveness probe.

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
            exp_annotations:
              summary: Requests to ill have failed with INTERNAL
              action: >-
                Find request failed at level error in the log, and report a bug with it.
      - { alertname: ConvserveInternalErrors, eval_time: 31m }
      - alertname: ConvserveAuthenticationFailures
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, reason: UNAUTHENTICATED }
            exp_annotations:
              summary: ill is refusing requests that have no valid token
              action: >-
                Look for a client with an old token, and check who can reach the port.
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
            exp_annotations:
              summary: Jobs on ill cannot use their folder
              action: >-
                Read the cause in the log's line jobs are held up. If the disk is full, free space, and the jobs go on
                by themselves.

  - name: all items of a job fail at once
    interval: 1m
    input_series:
      - { series: 'convserve_job_items_total{instance="ill", outcome="failed"}', values: 0x19 8x30 }
      - { series: 'convserve_job_items_total{instance="ill", outcome="succeeded"}', values: 0x50 }
      - { series: 'convserve_job_items_total{instance="healthy", outcome="failed"}', values: 0x50 }
      - { series: 'convserve_job_items_total{instance="healthy", outcome="succeeded"}', values: 0+100x50 }
    alert_rule_test:
      - { alertname: ConvserveJobItemsFailed, eval_time: 19m }
      - alertname: ConvserveJobItemsFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, outcome: failed }
            exp_annotations:
              summary: Items of batch jobs on ill have failed
              action: &ConvserveJobItemsFailed >-
                Find the job and its identity in the log's job done lines. As that identity, run convserve job watch ID
                for the causes, and submit the corrected items again.
      - alertname: ConvserveJobItemsFailed
        eval_time: 33m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, outcome: failed }
            exp_annotations:
              summary: Items of batch jobs on ill have failed
              action: *ConvserveJobItemsFailed
      - { alertname: ConvserveJobItemsFailed, eval_time: 36m }

  - name: a small job fails whole beside a large one that succeeds
    interval: 1m
    input_series:
      - { series: 'convserve_job_items_total{instance="ill", outcome="failed"}', values: 0x19 1x30 }
      - { series: 'convserve_job_items_total{instance="ill", outcome="succeeded"}', values: 0+10000x50 }
    alert_rule_test:
      - alertname: ConvserveJobItemsFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, outcome: failed }
            exp_annotations:
              summary: Items of batch jobs on ill have failed
              action: *ConvserveJobItemsFailed

  - name: items fail before the server's first scrape
    interval: 1m
    input_series:
      - { series: 'convserve_job_items_total{instance="ill", outcome="failed"}', values: _x20 8x30 }
    alert_rule_test:
      - alertname: ConvserveJobItemsFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, outcome: failed }
            exp_annotations:
              summary: Items of batch jobs on ill have failed
              action: *ConvserveJobItemsFailed
      - { alertname: ConvserveJobItemsFailed, eval_time: 36m }

  - name: items fail as a server comes back after an hour
    interval: 1m
    input_series:
      - { series: 'convserve_job_items_total{instance="ill", outcome="failed"}', values: 8x19 stale _x60 3x30 }
      - { series: 'convserve_job_items_total{instance="unreachable", outcome="failed"}', values: 8x19 stale _x60 8x30 }
      - { series: 'convserve_job_items_total{instance="restarted", outcome="failed"}', values: 8x19 stale _x60 0x30 }
    alert_rule_test:
      - alertname: ConvserveJobItemsFailed
        eval_time: 82m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, outcome: failed }
            exp_annotations:
              summary: Items of batch jobs on ill have failed
              action: *ConvserveJobItemsFailed
      - { alertname: ConvserveJobItemsFailed, eval_time: 97m }

  - name: as many items fail again after a restart
    interval: 1m
    input_series:
      - { series: 'convserve_job_items_total{instance="ill", outcome="failed"}', values: 8x19 0 8x30 }
    alert_rule_test:
      - { alertname: ConvserveJobItemsFailed, eval_time: 20m }
      - alertname: ConvserveJobItemsFailed
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill, outcome: failed }
            exp_annotations:
              summary: Items of batch jobs on ill have failed
              action: *ConvserveJobItemsFailed

  - name: job quota
    interval: 1m
    input_series:
      - { series: 'convserve_limit{instance="ill", name="job_bytes"}', values: 1000x10 }
      - { series: 'convserve_job_stored_bytes{instance="ill"}', values: 850x10 }
      - { series: 'convserve_limit{instance="roomy", name="job_bytes"}', values: 1000x10 }
      - { series: 'convserve_job_stored_bytes{instance="roomy"}', values: 790x10 }
      - { series: 'convserve_limit{instance="fetched", name="job_bytes"}', values: 1000x10 }
      - { series: 'convserve_job_stored_bytes{instance="fetched"}', values: 990x3 100x6 }
      - { series: 'convserve_limit{instance="jobs-off", name="job_bytes"}', values: 0x10 }
      - { series: 'convserve_job_stored_bytes{instance="jobs-off"}', values: 850x10 }
      - { series: 'convserve_limit{instance="roomy", name="program_bytes"}', values: 100x10 }
    alert_rule_test:
      - { alertname: ConvserveJobBytesNearLimit, eval_time: 4m }
      - alertname: ConvserveJobBytesNearLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: ill }
            exp_annotations:
              summary: All jobs on ill hold 85% of what one identity may
              action: >-
                Have each identity check convserve job list and delete the jobs that it has fetched, or raise
                --job-bytes, or lower --job-days. The limit is for each identity, so with several, all may still have
                room.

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
            exp_annotations:
              summary: ill cannot write to its state folder
              action: >-
                Free space in the state folder, or correct its owner. Until then, new tuning is lost at a restart.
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
            exp_annotations:
              summary: ill sheds 20% of its requests
              action: >-
                Read in the log which limit is reached. Add devices, or raise that limit if waits are short.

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
            exp_annotations:
              summary: ill uses 90% of its queue_length limit
              action: &ConvserveNearLimit >-
                Raise the setting in the name label, or find the client that holds too much.
          - exp_labels: { severity: warning, instance: ill, name: inflight_bytes }
            exp_annotations:
              summary: ill uses 85% of its inflight_bytes limit
              action: *ConvserveNearLimit
          - exp_labels: { severity: warning, instance: ill, name: shared_bytes }
            exp_annotations:
              summary: ill uses 100% of its shared_bytes limit
              action: *ConvserveNearLimit
          - exp_labels: { severity: warning, instance: ill, name: resident_bytes, device: 0 }
            exp_annotations:
              summary: ill uses 95% of its resident_bytes limit
              action: *ConvserveNearLimit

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
            exp_annotations:
              summary: Device 0 of ill keeps running out of memory
              action: >-
                Check in the dashboard's row Devices whether other processes hold the memory. If not, lower
                --resident-bytes or --workspace-limit.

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
            exp_annotations:
              summary: One task in 20 waits over a second for device 0 of ill
              action: >-
                Add devices, or raise this alert's threshold if requests are long by nature.
