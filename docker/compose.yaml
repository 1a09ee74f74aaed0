# A batch job:     DATA=$PWD docker compose -f docker/compose.yaml run --rm job fit data.csv -t y
# A Dask cluster:  DATA=$PWD docker compose -f docker/compose.yaml --profile dask up
name: gpulsq

x-cpu: &cpu
  image: gpulsq:cpu
  pull_policy: build
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  user: ${RUN_AS:-1000:1000}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  cpus: ${CPUS:-2}
  mem_limit: ${MEMORY:-4g}

x-job: &job
  network_mode: none
  volumes: ["${DATA:?Set DATA to the absolute path of the folder with your files}:/data"]

x-dask: &dask
  profiles: [dask]
  entrypoint: [with-kernels, dask]
  init: true
  volumes: ["${DATA:?Set DATA to the absolute path of the folder with your files}:/data:ro"]

services:
  job:
    <<: [*job, *cpu]
    profiles: [job]

  gpu-job:
    <<: [*job, *cpu]
    profiles: [gpu]
    image: gpulsq:gpu
    build: {context: .., dockerfile: docker/Dockerfile, target: gpu}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  scheduler:
    <<: [*dask, *cpu]
    command: [scheduler, --port, "8786", --no-dashboard]
    # Whoever reaches a scheduler can run code on its workers.
    ports: ["127.0.0.1:8786:8786"]

  worker:
    <<: [*dask, *cpu]
    # Built by the scheduler's service: two builds of one tag would race.
    build: !reset null
    pull_policy: never
    command: [worker, "tcp://scheduler:8786", --no-dashboard]
    depends_on: [scheduler]
    restart: on-failure
    deploy:
      replicas: ${WORKERS:-2}
