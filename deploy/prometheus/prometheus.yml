global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The rules know the job by this name.
  - job_name: convserve
    static_configs:
      - targets: ["convserve:9464"]
