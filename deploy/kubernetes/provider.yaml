# The daemon as a pod. It needs rights.yaml, an image of your own, and the ConfigMap `provider`
# with network.toml and prices.toml: see docs/kubernetes.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: provider
  namespace: gpumart
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpumart}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpumart}
    spec:
      serviceAccountName: provider
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: provider
          image: registry.example/gpumart
          command: [gpumart, provide, --kubernetes, --config, /etc/gpumart/prices.toml]
          env:
            - {name: GPUMART_HOME, value: /data/home}
            - {name: GPUMART_NETWORK, value: /etc/gpumart/network.toml}
          ports:
            - {name: tcp, containerPort: 7421, protocol: TCP}
            - {name: quic, containerPort: 7421, protocol: UDP}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: settings, mountPath: /etc/gpumart, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: provider}
  volumeClaimTemplates:
    # Keys, the ledger, and each lease's files before and after its job.
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
