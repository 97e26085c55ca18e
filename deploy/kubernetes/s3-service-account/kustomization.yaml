# S3 credentials from a role, which are renewed while the job runs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service-account.yaml
patches:
  - target: { kind: RayCluster }
    patch: |
      - op: add
        path: /spec/headGroupSpec/template/spec/serviceAccountName
        value: ckpt-service-head
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/serviceAccountName
        value: ckpt-service-worker
