# Each alert's `action` says what to do, as docs/monitoring.md does.
# After a change: promtool test rules alerts.test.yml
groups:
  - name: convserve-availability
    rules:
      - alert: ConvserveDown
        expr: up{job="convserve"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          action: >-
            Read the end of the log, where a server that cannot start says why. If it runs, check --metrics-listen and
            the network.

      - alert: ConvserveAbsent
        expr: absent(up{job="convserve"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus has no target in the job convserve"
          action: >-
            Check that the pods exist, and that their Prometheus job is named convserve.

      - alert: ConvserveNotServing
        expr: convserve_serving == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} runs, but its health is NOT_SERVING"
          action: >-
            Read in the log why workers cannot start, and check the driver and the GPU. A long --warm also raises this
            alert.

      # With no worker on any device, ConvserveNotServing speaks for all.
      - alert: ConvserveDeviceWithoutWorker
        expr: convserve_worker_up == 0 and on (job, instance) convserve_serving == 1
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} has no worker"
          action: >-
            Check that GPU, or leave it out of --device. The others go on serving.

  - name: convserve-faults
    rules:
      - alert: ConvserveWorkerRestarted
        expr: increase(convserve_worker_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The worker of device {{ $labels.device }} of {{ $labels.instance }} ended: {{ $labels.cause }}"
          action: >-
            Read in the log what the worker ran. If the cause is killed, check whether the host ran out of memory.
            Clients must put their resident tensors again.

      - alert: ConvserveWorkerCrashLoop
        expr: sum without (cause) (increase(convserve_worker_restarts_total[15m])) > 5
        labels: { severity: critical }
        annotations:
          summary: "The workers of device {{ $labels.device }} of {{ $labels.instance }} keep ending"
          action: >-
            Read in the log what the workers ran. If it names different problems, or none, check the GPU and its driver.

      - alert: ConvserveFrontendRestarted
        expr: increase(convserve_frontend_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A front end of {{ $labels.instance }} ended"
          action: >-
            Check the host's memory against --inflight-bytes. If there was enough, report a bug with the log.

      # The supervisor's processor time falls only when the whole server starts anew.
      - alert: ConvserveServerCrashLoop
        expr: resets(convserve_process_cpu_seconds_total{role="supervisor"}[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes"
          action: >-
            Check the container's memory limit and its liveness probe.

      - alert: ConvserveInternalErrors
        expr: increase(convserve_request_failures_total{reason="INTERNAL"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.instance }} have failed with INTERNAL"
          action: >-
            Find request failed at level error in the log, and report a bug with it.

      # Any failed item counts, since a share would hide a small job that failed whole behind a large one that succeeds.
      # The second part is for items that failed before a server's first scrape, which increase() cannot see.
      - alert: ConvserveJobItemsFailed
        expr: >-
          increase(convserve_job_items_total{outcome="failed"}[15m]) > 0
          or (
            convserve_job_items_total{outcome="failed"} > 0
            unless convserve_job_items_total == last_over_time(convserve_job_items_total[1d] offset 15m)
          )
        labels: { severity: warning }
        annotations:
          summary: "Items of batch jobs on {{ $labels.instance }} have failed"
          action: >-
            Find the job and its identity in the log's job done lines. As that identity, run convserve job watch ID for
            the causes, and submit the corrected items again.

      - alert: ConvserveJobsHeldUp
        expr: increase(convserve_job_storage_failures_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Jobs on {{ $labels.instance }} cannot use their folder"
          action: >-
            Read the cause in the log's line jobs are held up. If the disk is full, free space, and the jobs go on by
            themselves.

      # Only a newly tuned problem is written, so failures may be far apart.
      - alert: ConvserveStateUnwritable
        expr: increase(convserve_state_write_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its state folder"
          action: >-
            Free space in the state folder, or correct its owner. Until then, new tuning is lost at a restart.

      - alert: ConvserveAuthenticationFailures
        expr: increase(convserve_request_failures_total{reason="UNAUTHENTICATED"}[10m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is refusing requests that have no valid token"
          action: >-
            Look for a client with an old token, and check who can reach the port.

  - name: convserve-capacity
    rules:
      - alert: ConvserveOverloaded
        expr: >-
          sum without (reason) (rate(convserve_request_failures_total{reason="OVERLOADED"}[5m]))
          / sum without (op, code) (rate(convserve_requests_total[5m]))
          > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sheds {{ $value | humanizePercentage }} of its requests"
          action: >-
            Read in the log which limit is reached. Add devices, or raise that limit if waits are short.

      # A limit of 0 turns its feature off.
      - alert: ConvserveNearLimit
        expr: >-
          (
            avg_over_time(convserve_queue_depth[5m])
              / on (job, instance) group_left (name) convserve_limit{name="queue_length"}
            or avg_over_time(convserve_inflight_bytes[5m])
              / on (job, instance) group_left (name) convserve_limit{name="inflight_bytes"}
            or avg_over_time(convserve_shared_bytes[5m])
              / on (job, instance) group_left (name) (convserve_limit{name="shared_bytes"} > 0)
            or avg_over_time(convserve_resident_bytes[5m])
              / on (job, instance, device) group_left (name) (convserve_limit{name="resident_bytes"} > 0)
          ) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its {{ $labels.name }} limit"
          action: >-
            Raise the setting in the name label, or find the client that holds too much.

      # The limit is for each identity and the metric is their total, so with several identities this may come early.
      - alert: ConvserveJobBytesNearLimit
        expr: convserve_job_stored_bytes / on (job, instance) (convserve_limit{name="job_bytes"} > 0) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "All jobs on {{ $labels.instance }} hold {{ $value | humanizePercentage }} of what one identity may"
          action: >-
            Have each identity check convserve job list and delete the jobs that it has fetched, or raise --job-bytes,
            or lower --job-days. The limit is for each identity, so with several, all may still have room.

      # The server usually recovers from one by releasing its pools.
      - alert: ConvserveDeviceMemoryShort
        expr: increase(convserve_device_memory_shortages_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} keeps running out of memory"
          action: >-
            Check in the dashboard's row Devices whether other processes hold the memory. If not, lower --resident-bytes
            or --workspace-limit.

      - alert: ConvserveSlowQueue
        expr: histogram_quantile(0.95, rate(convserve_queue_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One task in 20 waits over a second for device {{ $labels.device }} of {{ $labels.instance }}"
          action: >-
            Add devices, or raise this alert's threshold if requests are long by nature.
