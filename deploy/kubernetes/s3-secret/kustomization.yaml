# S3 credentials from the Secret ckpt-service-s3, whose keys become environment variables.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: { kind: RayCluster }
    patch: |
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/envFrom
        value: [{ secretRef: { name: ckpt-service-s3 } }]
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/envFrom
        value: [{ secretRef: { name: ckpt-service-s3 } }]
