# docs/deployment.md says what to do about each. After a change: promtool test rules alerts.test.yml
groups:
  - name: convserve-availability
    rules:
      - alert: ConvserveDown
        expr: up{job="convserve"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: ConvserveAbsent
        expr: absent(up{job="convserve"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus has no target in the job convserve"

      - alert: ConvserveNotServing
        expr: convserve_serving == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} runs, but its health is NOT_SERVING"

      # With no worker on any device, ConvserveNotServing speaks for all.
      - alert: ConvserveDeviceWithoutWorker
        expr: convserve_worker_up == 0 and on (job, instance) convserve_serving == 1
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} has no worker"

  - name: convserve-faults
    rules:
      - alert: ConvserveWorkerRestarted
        expr: increase(convserve_worker_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The worker of device {{ $labels.device }} of {{ $labels.instance }} ended: {{ $labels.cause }}"

      - alert: ConvserveWorkerCrashLoop
        expr: sum without (cause) (increase(convserve_worker_restarts_total[15m])) > 5
        labels: { severity: critical }
        annotations:
          summary: "The workers of device {{ $labels.device }} of {{ $labels.instance }} keep ending"

      - alert: ConvserveFrontendRestarted
        expr: increase(convserve_frontend_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A front end of {{ $labels.instance }} ended"

      # The supervisor's processor time falls only when the whole server starts anew.
      - alert: ConvserveServerCrashLoop
        expr: resets(convserve_process_cpu_seconds_total{role="supervisor"}[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes"

      - alert: ConvserveInternalErrors
        expr: increase(convserve_request_failures_total{reason="INTERNAL"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.instance }} have failed with INTERNAL"

      # Only a newly tuned problem is written, so failures may be far apart.
      - alert: ConvserveJobsHeldUp
        expr: increase(convserve_job_storage_failures_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Jobs on {{ $labels.instance }} cannot use their folder"

      - alert: ConvserveStateUnwritable
        expr: increase(convserve_state_write_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its state folder"

      - alert: ConvserveAuthenticationFailures
        expr: increase(convserve_request_failures_total{reason="UNAUTHENTICATED"}[10m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is refusing requests that have no valid token"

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

      # The server usually recovers from one by releasing its pools.
      - alert: ConvserveDeviceMemoryShort
        expr: increase(convserve_device_memory_shortages_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} keeps running out of memory"

      - alert: ConvserveSlowQueue
        expr: histogram_quantile(0.95, rate(convserve_queue_duration_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One task in 20 waits over a second for device {{ $labels.device }} of {{ $labels.instance }}"
