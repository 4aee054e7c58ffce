# start.sh writes `key` and `target.yml` beside its copy of this file.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: opserve
    file_sd_configs:
      - files: [target.yml]
    authorization:
      credentials_file: key
    tls_config:
      # The certificate names the public host, and this call stays on Compose's own network.
      insecure_skip_verify: true
