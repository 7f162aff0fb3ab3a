# Four pods of eight GPUs, with a process in each, that share nothing but a bucket.
# Replace IMAGE (with nybble[cuda,gs] installed), SERVICE_ACCOUNT (which may write to the bucket) and BUCKET.

# Gives each pod a name, POD.nybble, by which the others find process 0.
apiVersion: v1
kind: Service
metadata:
  name: nybble
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: nybble
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nybble
spec:
  completionMode: Indexed  # Sets JOB_COMPLETION_INDEX, the process's number.
  completions: 4
  parallelism: 4
  backoffLimit: 0  # One new pod cannot join the rest. Create the Job again to resume.
  template:
    spec:
      subdomain: nybble
      restartPolicy: Never
      serviceAccountName: SERVICE_ACCOUNT
      terminationGracePeriodSeconds: 300  # Time to save after SIGTERM.
      shareProcessNamespace: true  # Otherwise nybble is process 1 of its container, which SIGTERM does not end.
      containers:
        - name: train
          image: IMAGE
          command: [nybble, train, books_50m]
          args:
            - run.dir=gs://BUCKET/runs/books
            - data.train=gs://BUCKET/books/train-*.jsonl.xz
            - data.valid=gs://BUCKET/books/valid.jsonl.xz
            - data.batch_size=256
            - data.cache_dir=/scratch/tokens
            - mesh.fsdp=8
          env:
            - {name: NYBBLE_COORDINATOR, value: "nybble-0.nybble:29500"}
            - {name: NYBBLE_PROCESS_COUNT, value: "4"}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}  # NCCL needs more than a container's default.
