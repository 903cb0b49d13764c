name: All tests

on:
  schedule:
    - cron: "17 2 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: "2.11", tests: suites }
          - { name: "2.8", tests: --ignore=suites/harness }
          - { name: "2.9", tests: --ignore=suites/harness }
          - { name: "2.14", tests: --ignore=suites/harness }
          - { name: "2.16", tests: --ignore=suites/harness }
          - { name: frameworks-2.11, tests: suites/test_frameworks.py }
          - { name: vllm-0.11, tests: suites/test_vllm.py }
          - { name: vllm-0.26, tests: suites/test_vllm.py }
          - { name: vllm-0.35, tests: suites/test_vllm.py }
          - { name: torchtitan-0.2, tests: suites/test_torchtitan.py }
          - { name: torchtitan-0.3, tests: suites/test_torchtitan.py }
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          name: ${{ matrix.name }}
      - run: python3 scripts/with_torch.py ${{ matrix.name }} pytest -n 2 --dist loadfile ${{ matrix.tests }}

  install:
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    timeout-minutes: 45
    strategy:
      matrix:
        source: [wheel, git]
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: pip install 'nox[uv]' && nox -s 'install(${{ matrix.source }})'
