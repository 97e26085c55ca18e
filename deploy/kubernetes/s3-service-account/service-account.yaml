apiVersion: v1
kind: ServiceAccount
metadata:
  name: ckpt-service
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/ckpt-service
