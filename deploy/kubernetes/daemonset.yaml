# Build deploy/Dockerfile, push it, and put its name under `image`. See docs/fleet.md.
# Needs Kubernetes 1.30, for appArmorProfile.
apiVersion: v1
kind: Namespace
metadata:
  name: allocprof
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: allocprof
  namespace: allocprof
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: allocprof
  template:
    metadata:
      labels:
        app.kubernetes.io/name: allocprof
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: allocprof
          image: allocprof:latest
          imagePullPolicy: IfNotPresent
          args:
            - -all
            - -listen=:9484
            - -host-root=/host
            - -postmortems=/var/lib/allocprof/postmortems
            - -label=node=$(NODE_NAME)
            - -log-format=json
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: http, containerPort: 9484}
          # No CPU limit: a throttled allocprof is late to take probes off a process that turns hot.
          resources:
            requests: {cpu: 100m, memory: 200Mi}
            limits: {memory: 1Gi}
          startupProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
          # Only allocprof can remove a probe, so a hung one must die, and soon.
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
            terminationGracePeriodSeconds: 2
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Add SYS_ADMIN before Linux 6.10, where kernel.perf_event_paranoid is above 2, for -hook=inline,
              # or to follow a process whose main thread has exited.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_OVERRIDE, CHECKPOINT_RESTORE, KILL]
            # The runtimes' default profiles keep a container from looking into other processes.
            appArmorProfile: {type: Unconfined}
            seccompProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: pods, mountPath: /host/var/log/pods, readOnly: true}
            - {name: containers, mountPath: /host/var/log/containers, readOnly: true}
            - {name: cgroups, mountPath: /host/sys/fs/cgroup, readOnly: true}
            - {name: state, mountPath: /var/lib/allocprof}
            - {name: scratch, mountPath: /var/tmp}
      volumes:
        - {name: pods, hostPath: {path: /var/log/pods}}
        - {name: containers, hostPath: {path: /var/log/containers}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: state, hostPath: {path: /var/lib/allocprof, type: DirectoryOrCreate}}
        - {name: scratch, emptyDir: {}}
