rule_files:
  - alerts.yml

scrape_configs:
  - job_name: hostler
    scrape_interval: 15s
    static_configs:
      - targets: ["localhost:7420"]
    # With api_keys, put one of them in a file that only Prometheus can read:
    # authorization: {credentials_file: /etc/prometheus/hostler.key}
