# A project admin applies this: what pods in one namespace get by default, and at most.
apiVersion: gpufence.dev/v1alpha1
kind: MPSConfig
metadata: {name: default, namespace: vision-dev}
spec:
  defaults: {memory: 2Gi, threadPercentage: 25}
  max: {memory: 8Gi, threadPercentage: 40}
