# RDMA between two containers, with no capability, device or kernel module. From the checkout:
#
#     docker compose -f examples/compose/compose.yaml run --rm client

x-rnic: &rnic
  build:
    context: ../..
    dockerfile: examples/compose/Dockerfile
  user: "65534:65534"
  cap_drop: [ALL]
  init: true

services:
  server:
    <<: *rnic
    command: rnic exec --network host -- rping -s -C 10 -V
    healthcheck:
      # An RDMA listener is a TCP listener.
      test: bash -c '</dev/tcp/127.0.0.1/7174'
      interval: 1s
      retries: 30

  client:
    <<: *rnic
    command: rnic exec --network host -- rping -c -a server -C 10 -V -v
    depends_on:
      server:
        condition: service_healthy
