apiVersion: batch/v1
kind: Job
metadata:
  name: titan-elastic
spec:
  # One pod a replica. Keep these two and TITAN_ELASTIC_GROUP_SIZE equal.
  completions: 2
  parallelism: 2
  completionMode: Indexed
  backoffLimitPerIndex: 10
  podReplacementPolicy: Failed  # Never two pods with one id.
  podFailurePolicy:
    rules:
      - action: FailJob  # Fatal: it would only happen again.
        onExitCodes: {containerName: trainer, operator: In, values: [78]}
      - action: Ignore  # It stopped cleanly, and wants to resume. That is not counted as a retry.
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels: {app.kubernetes.io/component: replica}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 330  # Above shutdown_timeout_seconds, which must cover a step and a save.
      automountServiceAccountToken: false
      shareProcessNamespace: true  # As process 1, Python would miss an early SIGTERM, and reap no orphans.
      tolerations:  # Leave a dead node after 15 s, not 300.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: titan-elastic
          command: [titan-elastic, replica]
          args:
            - --nproc-per-host=8  # Keep it equal to the limit of GPUs. A host that shows fewer is then at fault.
            - --job.config_file=/mnt/config/train.toml
            - --job.dump_folder=/mnt/runs/train
            - --resilience.shutdown_timeout_seconds=300
            - --resilience.run_workload_inspector_server
            - --inspector.host=0.0.0.0
            - --inspector.port=29520
          env:
            - {name: TORCHFT_LIGHTHOUSE, value: "http://titan-elastic-lighthouse:29510"}
            - {name: TITAN_ELASTIC_GROUP_SIZE, value: "2"}
            - {name: HF_HOME, value: /mnt/runs/huggingface}  # So that a new pod needs no download.
            - name: TITAN_ELASTIC_SECRET
              valueFrom:
                secretKeyRef: {name: titan-elastic, key: secret}
          ports:
            - {name: inspector, containerPort: 29520}
          # An hour, for a first start's downloads and indexing. It must also outlast the wait for a replica's other
          # pods: the probe's stop is an exit 75, which a Job would retry for ever.
          startupProbe:
            httpGet: {path: /healthz, port: inspector}
            failureThreshold: 360
          livenessProbe:  # Slower than the monitor, whose restart is cheaper.
            httpGet: {path: /healthz, port: inspector}
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:  # The controller takes a ready pod for one that trains, so joining must not be enough.
            httpGet: {path: /trainz, port: inspector}
            timeoutSeconds: 5
          resources:
            # Without requests a pod is the first to be starved and evicted. Ask for most of the node.
            requests: {cpu: "32", memory: 256Gi}
            limits: {nvidia.com/gpu: 8}  # Keep it equal to --nproc-per-host.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /mnt/config, readOnly: true}
            - {name: runs, mountPath: /mnt/runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: titan-elastic}
        - name: runs
          persistentVolumeClaim: {claimName: titan-elastic}
        - name: shm
          emptyDir: {medium: Memory}
