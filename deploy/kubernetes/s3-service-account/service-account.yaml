# Two, since KubeRay gives the head's account the autoscaler's rights over pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ckpt-service-head
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/ckpt-service
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ckpt-service-worker
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/ckpt-service
