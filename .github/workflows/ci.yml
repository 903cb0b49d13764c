name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # Each environment has a job of its own, because a default runner's disk holds only one.
    strategy:
      fail-fast: false
      matrix:
        name: ["2.8", "2.9", "2.11", "2.14", "2.16", frameworks-2.11, vllm-0.11, torchtitan-0.2]
    runs-on: ubuntu-latest
    container: python:3.12-bookworm # The steps install with apt-get, as root.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          name: ${{ matrix.name }}
      - run: .ci/run ${{ matrix.name }}
