global:
  scrape_interval: 5s

scrape_configs:
  # Each replica by its own address: through the proxy, their counters would be mixed up.
  - job_name: opserve
    dns_sd_configs:
      - names: [opserve]
        type: A
        port: 8000
        refresh_interval: 5s
    authorization:
      credentials_file: /tmp/api-token
