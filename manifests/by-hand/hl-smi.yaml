# Gaudi software 1.21.4 and PyTorch 2.6.0. It does not need hpurun.
apiVersion: v1
kind: Pod
metadata:
  name: hl-smi # the name to use in kubectl commands
spec:
  restartPolicy: Never # otherwise the container restarts every time it exits
  activeDeadlineSeconds: 1200 # the time limit
  containers:
  - name: main
    image: vault.habana.ai/gaudi-docker/1.21.4/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest
    command: [hl-smi]
    resources:
      limits:
        habana.ai/gaudi: 1 # one card
        cpu: 1
        memory: 1Gi
