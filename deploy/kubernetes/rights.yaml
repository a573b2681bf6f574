# All that `gpumart provide --kubernetes` needs, wherever it runs. docs/kubernetes.md says why.
apiVersion: v1
kind: Namespace
metadata:
  name: gpumart
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Apart from the daemon's, whose keys no pod that it may create can then mount.
apiVersion: v1
kind: Namespace
metadata:
  name: gpumart-leases
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Each lease's own policy opens what that lease may reach.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
  namespace: gpumart-leases
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: provider
  namespace: gpumart
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpumart-survey
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpumart-survey
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpumart-survey}
subjects:
  - {kind: ServiceAccount, name: provider, namespace: gpumart}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leases
  namespace: gpumart-leases
rules:
  - apiGroups: [""]
    resources: [pods, secrets, persistentvolumeclaims]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leases
  namespace: gpumart-leases
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: leases}
subjects:
  - {kind: ServiceAccount, name: provider, namespace: gpumart}
