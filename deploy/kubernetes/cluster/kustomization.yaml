apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - raycluster.yaml
components:
  - ../s3-secret # or ../s3-service-account
images:
  - name: ckpt-service
    newName: registry.example.com/ckpt-service
    newTag: 0.3.0
