# One worker node with all the machine's GPUs: docker compose -f infra/compose.yaml -f infra/compose.gpu.yaml up
services:
  worker:
    command: ray start --block --address=head:6379
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
