# Lets a run create and follow every kind of training job. Apply it in the run's namespace:
#   kubectl apply -n NAMESPACE -f kubeflow-rbac.yaml
# A stock install runs `kind: job` without it, but cannot always tell why a job waits.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: trainpool-launcher}
rules:
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [create, get, list, delete]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [create, get, list, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  # The secret keeps the job's token out of its manifest.
  - {apiGroups: [""], resources: [services, secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods, pods/log, events], verbs: [get, list]}
  # A run with no `store` reads its code from its own Workflow.
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
  # A Workload says why its queue does not admit a job.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: trainpool-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trainpool-launcher}
subjects:
  # The run's account. In a Kubeflow profile, that is default-editor.
  - {kind: ServiceAccount, name: pipeline-runner}
