# Three services that do not fit together. It needs the chart's pipelines.enabled, and these three Deployments.
apiVersion: gpufence.dev/v1alpha1
kind: GPUPipeline
metadata: {name: video, namespace: vision-prod}
spec:
  memoryBudget: 22Gi
  services:
    - name: speech
      target: {kind: Deployment, name: whisper}
      memory: 4Gi
      priority: 50
      phases: [transcribe, review]
    - name: analysis
      target: {kind: Deployment, name: video-analysis}
      memory: 4Gi
      priority: 40
      phases: [review]
    - name: image
      target: {kind: Deployment, name: comfyui}
      memory: 20Gi
      priority: 100
      phases: [render]
      startTimeout: 5m
      warmup: 10s
