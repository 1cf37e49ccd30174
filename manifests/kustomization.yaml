# Adapts the tutorial manifests to your account. Edit the marked lines, then start one of them by its name:
#   kubectl create -k manifests -l app.kubernetes.io/name=check-pod
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

configMapGenerator:
- name: settings
  literals:
  - user=demo # 1. your login name
  options:
    annotations: {config.kubernetes.io/local-config: "true"}

images:
- name: hpurun
  newName: hpurun # 2. where you pushed the image, as REGISTRY/PATH/hpurun

components:
# - kustomize/stock-image # or, instead of 2: Intel's own image, with hpurun from your home

resources:
- bench-16-cards.yaml
- check-job.yaml
- check-pod.yaml
- hl-smi-job.yaml
- hl-smi-pod.yaml
- install.yaml
- mnist-1-card.yaml
- mnist-16-cards.yaml
- mnist-8-cards.yaml
- mnist-cuda.yaml
- own-script.yaml
- validate.yaml

replacements:
- path: kustomize/user.yaml
