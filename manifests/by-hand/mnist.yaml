# Gaudi software 1.21.4 and PyTorch 2.6.0. Tutorial 2's script on one card, without hpurun.
apiVersion: batch/v1
kind: Job
metadata:
  name: mnist
spec:
  backoffLimit: 0 # no retries
  template:
    spec:
      restartPolicy: Never
      activeDeadlineSeconds: 1800
      hostIPC: true # as in Intel's examples; the Pod then has the node's /dev/shm
      containers:
      - name: main
        image: vault.habana.ai/gaudi-docker/1.21.4/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest
        command: [python3, mnist.py, --data-path, digits]
        workingDir: /home/demo/tutorials # the folder that contains mnist.py and digits
        env:
        - {name: PT_HPU_LAZY_MODE, value: "1"}
        resources:
          limits:
            habana.ai/gaudi: 1
            hugepages-2Mi: 95000Mi
            cpu: 11
            memory: 51Gi
        volumeMounts:
        - {name: home, mountPath: /home/demo}
      volumes:
      - name: home
        hostPath: {path: /home/demo, type: Directory}
