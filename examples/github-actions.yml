# A workflow that runs the compose example on a hosted runner, which has no RDMA hardware.
# Copy it to .github/workflows, and replace the commands in compose.yaml with your tests.

name: RDMA
on: [push, pull_request]

jobs:
  two-containers:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: docker compose -f examples/compose/compose.yaml run --rm client
