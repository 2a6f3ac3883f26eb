# A Ray head, two workers and an S3 store on one machine. See docs/infrastructure.md.
# The two published ports are on loopback; one needs the token and the other the S3 keys.
name: dytag

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose an access key for the store}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret key for the store}

x-node: &node
  image: dytag-dist
  pull_policy: never
  init: true
  shm_size: 2gb
  stop_grace_period: 60s
  environment:
    <<: *s3-keys
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_DEFAULT_REGION: us-east-1
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token, for example with openssl rand -hex 32}

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: infra/Dockerfile
    command: ray start --block --head --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, ray, health-check, --address, "127.0.0.1:6379"]
      interval: 10s
      start_period: 60s
    depends_on:
      bucket:
        condition: service_completed_successfully

  worker:
    <<: *node
    command: ray start --block --address=head:6379 --num-cpus=${DYTAG_WORKER_CPUS:-2}
    restart: on-failure
    deploy:
      replicas: ${DYTAG_WORKER_NODES:-2}
    volumes:
      - cache:/cache
    depends_on:
      head:
        condition: service_healthy

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.port.iceberg=0
    environment: *s3-keys
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - store:/data

  bucket:
    <<: *node
    command:
      - python
      - -c
      - import s3fs; store = s3fs.S3FileSystem(); store.exists("dytag") or store.mkdir("dytag")
    restart: on-failure:10
    depends_on:
      - s3

volumes:
  cache:
  store:
