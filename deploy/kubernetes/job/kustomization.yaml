# The job makes its own cluster, with the spec of ../cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cluster
  - rayjob.yaml
patches:
  - target: { kind: RayCluster }
    patch: |
      - op: add
        path: /metadata/annotations
        value: { config.kubernetes.io/local-config: "true" }
replacements:
  - source: { kind: RayCluster, fieldPath: spec }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.rayClusterSpec]
