# Every place where a tutorial manifest names its user.
source: {kind: ConfigMap, name: settings, fieldPath: data.user}
targets:
- select: {labelSelector: app.kubernetes.io/managed-by=hpurun}
  fieldPaths: [metadata.namespace]
  options: {delimiter: "-", index: 0}
- select: {name: install}
  fieldPaths: [spec.template.spec.containers.0.args.*]
  options: {delimiter: /, index: 2}

- select: {kind: Pod}
  fieldPaths:
  - spec.serviceAccountName
- select: {kind: Pod}
  fieldPaths:
  - spec.containers.0.workingDir
  - spec.containers.0.env.[name=^HOME$].value
  - spec.containers.0.volumeMounts.[name=home].mountPath
  - spec.volumes.[name=home].hostPath.path
  options: {delimiter: /, index: 2}
- select: {kind: Pod}
  fieldPaths:
  - spec.containers.0.volumeMounts.[name=ceph].mountPath
  - spec.volumes.[name=ceph].hostPath.path
  - spec.containers.0.env.[name=HPURUN_JOB_DIR].value
  - spec.containers.0.env.[name=HPURUN_CACHE].value
  options: {delimiter: /, index: 4}

- select: {kind: Job}
  fieldPaths:
  - spec.template.spec.serviceAccountName
- select: {kind: Job}
  fieldPaths:
  - spec.template.spec.containers.0.workingDir
  - spec.template.spec.containers.0.volumeMounts.[name=home].mountPath
  - spec.template.spec.volumes.[name=home].hostPath.path
  options: {delimiter: /, index: 2}
- select: {kind: Job}
  fieldPaths:
  - spec.template.spec.containers.0.volumeMounts.[name=ceph].mountPath
  - spec.template.spec.volumes.[name=ceph].hostPath.path
  options: {delimiter: /, index: 4}
- select: {kind: Job}
  reject: [{name: install}]
  fieldPaths:
  - spec.template.spec.containers.0.env.[name=^HOME$].value
  options: {delimiter: /, index: 2}
- select: {kind: Job}
  reject: [{name: install}]
  fieldPaths:
  - spec.template.spec.containers.0.env.[name=HPURUN_JOB_DIR].value
  - spec.template.spec.containers.0.env.[name=HPURUN_CACHE].value
  options: {delimiter: /, index: 4}

- select: {kind: MPIJob}
  fieldPaths:
  - spec.mpiReplicaSpecs.Launcher.template.spec.serviceAccountName
  - spec.mpiReplicaSpecs.Worker.template.spec.serviceAccountName
- select: {kind: MPIJob}
  fieldPaths:
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.workingDir
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.env.[name=^HOME$].value
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.volumeMounts.[name=home].mountPath
  - spec.mpiReplicaSpecs.Launcher.template.spec.volumes.[name=home].hostPath.path
  - spec.mpiReplicaSpecs.Worker.template.spec.containers.0.workingDir
  - spec.mpiReplicaSpecs.Worker.template.spec.containers.0.volumeMounts.[name=home].mountPath
  - spec.mpiReplicaSpecs.Worker.template.spec.volumes.[name=home].hostPath.path
  options: {delimiter: /, index: 2}
- select: {kind: MPIJob}
  fieldPaths:
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.volumeMounts.[name=ceph].mountPath
  - spec.mpiReplicaSpecs.Launcher.template.spec.volumes.[name=ceph].hostPath.path
  - spec.mpiReplicaSpecs.Worker.template.spec.containers.0.volumeMounts.[name=ceph].mountPath
  - spec.mpiReplicaSpecs.Worker.template.spec.volumes.[name=ceph].hostPath.path
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.env.[name=HPURUN_JOB_DIR].value
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.env.[name=HPURUN_CACHE].value
  - spec.mpiReplicaSpecs.Launcher.template.spec.containers.0.env.[name=HPURUN_WORKER_NOTES].value
  - spec.mpiReplicaSpecs.Worker.template.spec.containers.0.env.[name=HPURUN_WORKER_NOTES].value
  options: {delimiter: /, index: 4}
