apiVersion: 1
providers:
  - name: warmturn
    type: file
    options: {path: /etc/grafana/dashboards}
