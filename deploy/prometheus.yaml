global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# A service's name resolves to all of its containers, so --scale needs no change here.
scrape_configs:
  - job_name: router
    dns_sd_configs: [{names: [router], type: A, port: 8000, refresh_interval: 5s}]
  - job_name: prefill
    dns_sd_configs: [{names: [prefill], type: A, port: 8101, refresh_interval: 5s}]
  - job_name: decode
    dns_sd_configs: [{names: [decode], type: A, port: 8101, refresh_interval: 5s}]
