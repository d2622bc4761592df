# A researcher applies this. Without the annotations, the namespace's defaults apply.
apiVersion: v1
kind: Pod
metadata:
  name: train
  namespace: vision-dev
  annotations:
    gpufence.dev/memory: 4Gi
    gpufence.dev/thread-percentage: "25"
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: nvcr.io/nvidia/cuda:12.8.1-base-ubuntu24.04
      command: [sh, -c, "env | grep -E 'CUDA_MPS|GPU_QUOTA'; sleep 3600"]
      resources:
        limits: {nvidia.com/gpu: 1}
