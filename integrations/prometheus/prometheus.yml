global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files:
  - rules.yml

scrape_configs:
  - job_name: langcache-example
    static_configs:
      - targets: ["127.0.0.1:9464"]
