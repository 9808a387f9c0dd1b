apiVersion: 1
providers:
  - name: opserve
    options: {path: /etc/grafana/provisioning/dashboards}
