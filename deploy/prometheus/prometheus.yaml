# To merge into your own. Mount the Secret ckpt-service-ray-token at /etc/prometheus/ray.
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: /etc/prometheus/ray/auth_token
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      # Every pod, since the coordinator runs where the driver or rank 0 does. The token goes to no other.
      - source_labels:
          - __meta_kubernetes_namespace
          - __meta_kubernetes_pod_label_ray_io_is_ray_node
          - __meta_kubernetes_pod_container_port_name
        regex: default;yes;metrics
        action: keep
